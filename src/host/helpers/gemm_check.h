#pragma once

#include "host/helpers.h"

namespace dlop::impl {

// A GEMM that has passed every check. a, b and c have one rank, and keep their own sizes.
struct CheckedGemm {
  CheckedGemm(const HelperSite& site, const DlopGemm& request);

  int row_dimension() const { return c.ndim - 2; }
  int column_dimension() const { return c.ndim - 1; }

  View a;
  View b;
  View c;
  View bias;
  bool has_bias;
  double alpha;
  double beta;
  DlopActivation activation;
};

}  // namespace dlop::impl
