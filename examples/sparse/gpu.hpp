// The ops on the GPU, which gpu.cu defines. Each gives what its loop for the CPU gives.
#pragma once

#include <dlop/plugin.hpp>

// Calls `body(I{}, T{})` with the types of the indices and of the values.
template <class Body>
void dispatch(dlop::DType indices, dlop::DType values, const Body& body) {
  dlop::dispatch<int32_t, int64_t>(
      indices, [&](auto i) { dlop::dispatch<float, double>(values, [&](auto t) { body(i, t); }); });
}

[[noreturn]] inline void refuse_index(int64_t rows, int64_t index, int64_t position) {
  dlop::fail(DLOP_INVALID_ARGUMENT, "'index' must lie in [0, rows=%lld); got %lld at position %lld",
             static_cast<long long>(rows), static_cast<long long>(index), static_cast<long long>(position));
}

namespace gpu {

using dlop::CsrInput, dlop::Input, dlop::OpResource, dlop::Output, dlop::RowSparseInput;

void transpose(OpResource& res, CsrInput a, dlop::CsrOutput y);
void transpose(OpResource& res, RowSparseInput a, dlop::RowSparseOutput y);
void multiply(OpResource& res, CsrInput a, Input b, Output y);
void multiply_transposed(OpResource& res, CsrInput a, Input b, Output y);
void sample_product(OpResource& res, CsrInput pattern, Input left, Input right, const Output& values);
void sgd_update(OpResource& res, dlop::Mutable w, RowSparseInput grad, double lr);
void embedding_grad(OpResource& res, Input grad_y, Input index, int64_t rows, dlop::RowSparseOutput grad_w);

}  // namespace gpu
