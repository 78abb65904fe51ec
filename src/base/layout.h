#pragma once

#include <lib_api.h>

#include <array>
#include <span>
#include <string>
#include <string_view>

#include "base/dtype.h"

namespace dlop::impl {

// No dimension, size in bytes or span in bytes may pass this, so sums of two never overflow.
inline constexpr int64_t kMaxExtent = int64_t{1} << 62;

inline std::span<const int64_t> shape_of(const DLTensor& tensor) {
  return {tensor.shape, static_cast<size_t>(tensor.ndim)};
}
inline char* first_element(const DLTensor& tensor) {
  return static_cast<char*>(tensor.data) + tensor.byte_offset;
}

// A DLTensor that holds its own shape and strides, with `strides` set and `byte_offset` 0. The functions
// below that take a DLTensor need those two, and a tensor that has passed `check_layout`.
struct View : DLTensor {
  View() : DLTensor{} { point_at_own(); }
  // The same elements as `tensor`, whose strides may be null.
  explicit View(const DLTensor& tensor);
  // A dense tensor.
  View(void* memory, DLDevice place, DLDataType type, std::span<const int64_t> sizes);
  View(const View& other) : View(static_cast<const DLTensor&>(other)) {}
  View& operator=(const View& other) {
    assign(other);
    return *this;
  }
  ~View() = default;

  void assign(const DLTensor& tensor);
  void assign_dense(DLDevice place, DLDataType type, std::span<const int64_t> sizes);
  void set_dense_strides();
  // Stretches this to `sizes`, which it must broadcast to, with zero strides.
  void broadcast_to(std::span<const int64_t> sizes);

 private:
  void point_at_own() {
    shape = own_shape_.data();
    strides = own_strides_.data();
  }
  std::array<int64_t, DLOP_MAX_RANK> own_shape_;
  std::array<int64_t, DLOP_MAX_RANK> own_strides_;
};

// Refuses a rank, dtype, size or stride that no real tensor has. It takes any DLTensor, and does not look
// at `data`. Messages call the tensor `name`.
void check_layout(const DLTensor& tensor, std::string_view name);

int64_t element_count(const DLTensor& tensor);
inline int64_t byte_count(const DLTensor& tensor) {
  return element_count(tensor) * element_bytes(tensor.dtype);
}

// Row-major with no gaps. The strides of dimensions of size 1, and of empty tensors, do not matter.
bool is_dense(const DLTensor& tensor);
bool is_aligned(const DLTensor& tensor);
bool broadcasts_to(std::span<const int64_t> from, std::span<const int64_t> to);

// The bytes that a tensor's elements lie within, counted from its first element. Empty if it is.
struct ByteSpan {
  int64_t begin = 0;
  int64_t end = 0;
};
ByteSpan byte_span(const DLTensor& tensor);

// These two may say yes for layouts that interleave in ways that no slicing gives.
bool may_overlap(const DLTensor& a, const DLTensor& b);
bool may_overlap_itself(const DLTensor& tensor);
// Whether element i of `a` is element i of `b` in row-major order, for every i.
bool same_elements(const DLTensor& a, const DLTensor& b);

std::string describe(const DLTensor& tensor);  // "f32[8, 64]"

}  // namespace dlop::impl
