#pragma once

#include <string_view>

#include "backend/backend.h"

namespace dlop::impl {

// The arrays of a sparse tensor.
struct SparseParts {
  View values;
  View indices;
  View indptr;  // used only by CSR

  // Makes `tensor`, whose format is set, point at these.
  void attach_to(DlopTensor& tensor) const;
};

// Checks how the arrays of `tensor` fit its shape and each other, and views them. It reads no contents.
// `tensor.dl` has passed check_layout, and messages call it `name`.
void view_sparse(const DlopTensor& tensor, std::string_view name, SparseParts& parts);

// Replaces a part with a dense copy in workspace if it is strided or misaligned, or if `always`.
void make_dense(Launch& launch, Backend& backend, View& part, bool always);

// Refuses indices that are out of range, and an indptr that is out of order. The parts must be dense.
void validate_indices(Launch& launch, Backend& backend, const DlopTensor& tensor, std::string_view name);

}  // namespace dlop::impl
