// Sparse tensors, and the outputs that a kernel allocates once it knows their size.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_SPARSE_HPP_
#define DLOP_PLUGIN_SPARSE_HPP_

#include <dlop/plugin/tensor.hpp>

namespace dlop {

// Indices are in range, but may be unsorted or repeated: repeated entries add up.
template <DlopFormat Format, class Access>
class Sparse : public Tensor {
 public:
  explicit Sparse(const DlopTensor* tensor) : Tensor(tensor) {}

  // The number of stored entries of a CSR tensor, or of stored rows of a row-sparse one.
  int64_t count() const { return tensor_->indices->shape[0]; }
  DType index_dtype() const { return tensor_->indices->dtype; }

  View<Access> values() const { return View<Access>(*tensor_->values); }
  View<Access> indices() const { return View<Access>(*tensor_->indices); }
  View<Access> indptr() const {
    static_assert(Format == DLOP_FORMAT_CSR, "dlop: only a CSR tensor has an indptr");
    return View<Access>(*tensor_->indptr);
  }
};

using CsrInput = Sparse<DLOP_FORMAT_CSR, Input>;
using RowSparseInput = Sparse<DLOP_FORMAT_ROW_SPARSE, Input>;

namespace detail {

// An output that has no memory until the kernel allocates it, which it must do once.
template <DlopFormat Format>
class Unallocated {
 public:
  Unallocated(const DlopCall* call, int32_t index) : call_(call), index_(index) {}

  // `size` is that of the data-dependent dimension.
  Output allocate(int64_t size) const {
    static_assert(Format == DLOP_FORMAT_DENSE, "dlop: a sparse output needs allocate(count, index_dtype)");
    return Output(request(size, 64));
  }

  // `count` is the number of stored entries or rows, and `index_dtype` is i32 or i64.
  Sparse<Format, Output> allocate(int64_t count, DType index_dtype) const {
    static_assert(Format != DLOP_FORMAT_DENSE, "dlop: a dense output needs allocate(size)");
    return Sparse<Format, Output>(request(count, index_dtype.bits));
  }

 private:
  const DlopTensor* request(int64_t count, int32_t index_bits) const {
    check(call_->resource->allocate_output(call_->resource, index_, count, index_bits));
    return call_->outputs[index_];
  }

  const DlopCall* call_;
  int32_t index_;
};

}  // namespace detail

using DynamicOutput = detail::Unallocated<DLOP_FORMAT_DENSE>;
using CsrOutput = detail::Unallocated<DLOP_FORMAT_CSR>;
using RowSparseOutput = detail::Unallocated<DLOP_FORMAT_ROW_SPARSE>;

}  // namespace dlop

#endif  // DLOP_PLUGIN_SPARSE_HPP_
