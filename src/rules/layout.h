// The order in which a tensor's dimensions lie in memory.
#pragma once

#include <array>

#include "base/layout.h"
#include "registry/signature.h"

namespace dlop::rules {

// Dimensions from the outermost to the innermost.
class Order {
 public:
  // Row-major.
  explicit Order(int rank = 0);
  // That of a tensor's strides. It is row-major if they cannot tell, as when the tensor is broadcast.
  static Order of(const DLTensor& tensor);
  // That which `spec` declares for a tensor of this rank, or else row-major.
  static Order declared(const impl::TensorSpec& spec, int rank);

  std::span<const int8_t> dims() const { return std::span(dims_).first(rank_); }
  bool is_row_major() const { return std::ranges::is_sorted(dims()); }

  // Gives `tensor`, which has this rank, the strides of a dense one in this order.
  void lay_out(impl::View& tensor) const;
  // Reorders the sizes and strides of `tensor`, so that one which lies in this order becomes row-major.
  void permute(impl::View& tensor) const;

 private:
  int rank_;
  std::array<int8_t, DLOP_MAX_RANK> dims_;
};

// Whether the op treats each element alone: each tensor that has `...` has no other dimension.
bool is_elementwise(const impl::Signature& signature);

// Whether the op takes inputs in any order, and gives outputs in theirs: each of its tensors is just `...`,
// or an output is `like` an input.
bool keeps_order(const impl::Signature& signature);
bool has_only_elements(const impl::Signature& signature);

// The order for a new output of this shape: that which it declares; that of the input that it is `like`; for
// an elementwise op, that of the first input with the whole shape; or else row-major. `inputs` is by
// position, with null for an absent or sparse one.
Order output_order(const impl::Signature& signature, const impl::TensorSpec& output, int item,
                   std::span<const int64_t> shape, std::span<const DLTensor* const> inputs);

}  // namespace dlop::rules
