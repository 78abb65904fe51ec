// A tensor's values, apart from any memory that a kernel sees.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"

namespace dlop::impl::check {

using Dims = std::vector<int64_t>;

// It stops growing at 2^62.
int64_t product(const Dims& dims);

// Where a scalar of a tensor of the shape `whole` lies in one that broadcasts to it.
int64_t broadcast_from(const Dims& shape, const Dims& whole, int64_t at);

struct Tensor {
  std::string name;
  DLDataType dtype{};
  Dims shape;
  DlopFormat format = DLOP_FORMAT_DENSE;
  std::vector<char> bytes;  // the stored values, row-major
  Dims indices;
  Dims indptr;
  DLDataType index_dtype = kI64;

  // The shape of the stored values.
  Dims stored_shape() const;
  // Makes `bytes` zeros for that shape.
  void clear();

  // These count scalars, of which a complex number has two. `set` rounds to the dtype.
  int64_t size() const { return std::ssize(bytes) / element_alignment(dtype); }
  double get(int64_t at) const;
  void set(int64_t at, double value);

  // Where stored scalar `at` lies in the dense tensor, for each.
  Dims dense_positions() const;
  // "'x'[1, 2]", or "stored value 3 of 'a'".
  std::string scalar_name(int64_t at) const;
};

// A call's inputs or results, with nothing for an absent one.
using Tensors = std::vector<std::optional<Tensor>>;

// Whether arithmetic on it rounds.
inline bool is_inexact(DLDataType dtype) {
  return dtype.code != kDLInt && dtype.code != kDLUInt && dtype.code != kDLBool;
}
// The gap between 1 and the next number; 0 for exact types.
double epsilon(DLDataType dtype);

// c128 for a complex dtype, and f64 for any other.
inline DLDataType widest_like(DLDataType dtype) {
  return dtype.code == kDLComplex ? DLDataType{kDLComplex, 128, 1} : kF64;
}
// The greatest finite value of a float type.
double greatest(DLDataType dtype);

// The same stored values, rounded to another dtype with as many scalars.
Tensor converted(const Tensor& tensor, DLDataType dtype);
// Each tensor whose dtype is `from`, converted.
Tensors converted(Tensors tensors, DLDataType from, DLDataType to);
// Its scalars in row-major order, with zeros where a sparse one stores none.
std::vector<double> values_of(const Tensor& tensor);
// The size of the greatest finite one.
double largest_in(const std::vector<double>& values);
bool all_finite(const Tensors& tensors);

// As dense f64. Its indices must be valid.
Tensor widened(const Tensor& tensor);

}  // namespace dlop::impl::check
