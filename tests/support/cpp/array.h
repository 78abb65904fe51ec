// Tensors for tests.
#pragma once

#include <deque>
#include <dlop/host.hpp>
#include <vector>

using Floats = std::vector<float>;
using Sizes = std::vector<int64_t>;

inline constexpr DLDataType f32{kDLFloat, 32, 1};
inline constexpr DLDataType f64{kDLFloat, 64, 1};
inline constexpr DLDataType i32{kDLInt, 32, 1};
inline constexpr DLDataType i64{kDLInt, 64, 1};

// A CPU tensor over memory that someone else owns. With no strides given, they are null.
struct Borrowed : DlopTensor {
  Borrowed(void* data, Sizes shape, Sizes strides = {}, DLDataType dtype = f32);
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;

  Sizes sizes;
  Sizes steps;
};

// A dense f32 tensor. With no values given, it is filled with -1.
struct Array : Borrowed {
  explicit Array(const Sizes& shape, Floats given = {});

  Floats values;
};

int64_t count_of(const DLTensor& tensor);
Sizes sizes_of(const DLTensor& tensor);
// Element `index` in row-major order of an f32 tensor with strides.
float& element(const DlopTensor* tensor, int64_t index);
Floats elements(const DlopTensor* tensor);

// Arguments whose missing outputs are allocated here.
class Arguments : public DlopArguments {
 public:
  explicit Arguments(std::vector<const DlopTensor*> ins, std::vector<const DlopTensor*> outs = {});
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;

  size_t buffers_allocated() const { return buffers_.size(); }

 private:
  std::vector<const DlopTensor*> ins_;
  std::vector<const DlopTensor*> outs_;
  std::deque<std::vector<int64_t>> buffers_;
};
