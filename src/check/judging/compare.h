#pragma once

#include "check/base/tensor.h"

namespace dlop::impl::check {

// How far apart two right results may be. The default is not at all, though any NaN equals any other.
struct Tolerance {
  double relative = 0;  // of a tensor's largest value, or of what a sum of `terms` would round by
  int64_t terms = 0;    // how many numbers go into the results
};

// What adding in another order can do to `results`, which come from `inputs`.
Tolerance rounding(const Tensors& inputs, const Tensors& results);

// The first difference, as "'y'[2] is 3, not 4". Tensors that either side lacks are skipped.
std::optional<std::string> difference(const Tensors& got, const Tensors& expected, Tolerance tolerance = {});

}  // namespace dlop::impl::check
