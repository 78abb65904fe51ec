#include "check/base/tensor.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <dlop/plugin/half.hpp>

#include "base/layout.h"
#include "check/base/text.h"

namespace dlop::impl::check {
namespace {

template <int MantissaBits>
struct Float8 {
  uint8_t bits = 0;

  Float8() = default;
  // The positive finite codes are in the order of their values.
  explicit Float8(double value) {
    const auto distance = [&](uint8_t code) { return std::abs(magnitude(code) - std::abs(value)); };
    while (distance(bits + 1) < distance(bits)) ++bits;
    if (value < 0) bits |= 0x80;
  }
  explicit operator double() const { return (bits & 0x80 ? -1 : 1) * magnitude(bits & 0x7f); }

  static double magnitude(int code) {
    constexpr int kOne = 1 << MantissaBits;
    constexpr int kBias = (64 >> MantissaBits) - 1;
    if (code >= (MantissaBits == 3 ? 0x7f : 0x7c)) return code == 0x7c ? INFINITY : NAN;
    const int exponent = code / kOne;
    return std::ldexp(code % kOne + (exponent > 0 ? kOne : 0), std::max(exponent, 1) - kBias - MantissaBits);
  }
};

// Calls `body` with a value of the type of the dtype's scalars.
template <typename Body>
auto with_scalar(DLDataType dtype, Body body) {
  const int64_t bytes = element_alignment(dtype);
  if (dtype == kF8E4M3) return body(Float8<3>{});
  if (dtype == kF8E5M2) return body(Float8<2>{});
  if (dtype == kBf16) return body(bf16{});
  if (is_inexact(dtype)) return bytes == 2 ? body(f16{}) : bytes == 4 ? body(float{}) : body(double{});
  const auto integer = [&](auto with_sign, auto without) {
    return dtype.code == kDLInt ? body(with_sign) : body(without);
  };
  if (bytes <= 2) return bytes == 1 ? integer(int8_t{}, uint8_t{}) : integer(int16_t{}, uint16_t{});
  return bytes == 4 ? integer(int32_t{}, uint32_t{}) : integer(int64_t{}, uint64_t{});
}

int64_t scalars_in(DLDataType dtype) { return dtype.code == kDLComplex ? 2 : 1; }

std::vector<double> stored_values(const Tensor& tensor) {
  std::vector<double> values(tensor.size());
  with_scalar(tensor.dtype, [&](auto scalar) {
    for (size_t at = 0; at < values.size(); ++at) {
      std::memcpy(static_cast<void*>(&scalar), &tensor.bytes[at * sizeof scalar], sizeof scalar);
      values[at] = static_cast<double>(scalar);
    }
  });
  return values;
}

}  // namespace

int64_t product(const Dims& dims) {
  int64_t total = 1;
  for (const int64_t dim : dims) total = dim > 0 && total > kMaxExtent / dim ? kMaxExtent : total * dim;
  return total;
}

int64_t broadcast_from(const Dims& shape, const Dims& whole, int64_t at) {
  int64_t position = 0;
  int64_t stride = 1;
  for (auto own = shape.rbegin(), other = whole.rbegin(); own != shape.rend();
       stride *= *own++, at /= *other++)
    position += at % *other % *own * stride;
  return position;
}

Dims Tensor::stored_shape() const {
  if (format == DLOP_FORMAT_CSR) return {std::ssize(indices)};
  Dims stored = shape;
  if (format == DLOP_FORMAT_ROW_SPARSE) stored[0] = std::ssize(indices);
  return stored;
}

void Tensor::clear() { bytes.assign(product(stored_shape()) * element_bytes(dtype), 0); }

double Tensor::get(int64_t at) const {
  return with_scalar(dtype, [&](auto scalar) {
    std::memcpy(static_cast<void*>(&scalar), &bytes[at * sizeof scalar], sizeof scalar);
    return static_cast<double>(scalar);
  });
}

void Tensor::set(int64_t at, double value) {
  with_scalar(dtype, [&](auto type) {
    const auto scalar = static_cast<decltype(type)>(value);
    std::memcpy(&bytes[at * sizeof scalar], &scalar, sizeof scalar);
  });
}

Dims Tensor::dense_positions() const {
  const int64_t count = size();
  const int64_t width = indices.empty() ? count : count / std::ssize(indices);
  Dims positions(count);
  int64_t row = 0;
  for (int64_t at = 0; at < count; ++at) {
    const int64_t entry = at / width;
    while (format == DLOP_FORMAT_CSR && indptr[row + 1] <= entry) ++row;
    const int64_t first = format == DLOP_FORMAT_CSR ? row * shape[1] : 0;
    positions[at] = format == DLOP_FORMAT_DENSE ? at : (first + indices[entry]) * width + at % width;
  }
  return positions;
}

std::string Tensor::scalar_name(int64_t at) const {
  at /= scalars_in(dtype);
  if (format != DLOP_FORMAT_DENSE) return text("stored value {} of '{}'", at, name);
  Dims index(shape.size());
  for (size_t dim = shape.size(); dim-- > 0; at /= shape[dim]) index[dim] = at % shape[dim];
  return text("'{}'{}", name, shape.empty() ? "" : bracketed(index));
}

double epsilon(DLDataType dtype) {
  if (!is_inexact(dtype)) return 0;
  if (dtype.bits == 8) return dtype == kF8E4M3 ? 0x1p-3 : 0x1p-2;
  if (dtype.bits == 16) return dtype == kF16 ? 0x1p-10 : 0x1p-7;
  return element_alignment(dtype) == 4 ? 0x1p-23 : 0x1p-52;
}

double greatest(DLDataType dtype) {
  if (dtype.bits == 8) return dtype == kF8E4M3 ? 448 : 57344;
  return dtype == kF16 ? 65504 : element_alignment(dtype) == 8 ? DBL_MAX : FLT_MAX;
}

Tensor converted(const Tensor& tensor, DLDataType dtype) {
  Tensor made = tensor;
  if (dtype == tensor.dtype) return made;
  made.dtype = dtype;
  made.clear();
  const std::vector<double> values = stored_values(tensor);
  with_scalar(dtype, [&](auto type) {
    for (size_t at = 0; at < values.size(); ++at) {
      const auto scalar = static_cast<decltype(type)>(values[at]);
      std::memcpy(&made.bytes[at * sizeof scalar], &scalar, sizeof scalar);
    }
  });
  return made;
}

Tensors converted(Tensors tensors, DLDataType from, DLDataType to) {
  for (auto& tensor : tensors) {
    if (tensor && tensor->dtype == from) tensor = converted(*tensor, to);
  }
  return tensors;
}

std::vector<double> values_of(const Tensor& tensor) {
  std::vector<double> stored = stored_values(tensor);
  if (tensor.format == DLOP_FORMAT_DENSE) return stored;
  std::vector<double> dense(product(tensor.shape) * scalars_in(tensor.dtype));
  const Dims positions = tensor.dense_positions();
  for (size_t at = 0; at < stored.size(); ++at) dense[positions[at]] += stored[at];
  return dense;
}

double largest_in(const std::vector<double>& values) {
  double largest = 0;
  for (const double value : values) {
    if (std::abs(value) > largest && std::isfinite(value)) largest = std::abs(value);
  }
  return largest;
}

bool all_finite(const Tensors& tensors) {
  return std::ranges::all_of(tensors, [](auto& tensor) {
    return !tensor || std::ranges::all_of(stored_values(*tensor), [](double x) { return std::isfinite(x); });
  });
}

Tensor widened(const Tensor& tensor) {
  Tensor wide{tensor.name, kF64, tensor.shape};
  if (scalars_in(tensor.dtype) == 2) wide.shape.push_back(2);
  const std::vector<double> values = values_of(tensor);
  const auto* first = reinterpret_cast<const char*>(values.data());
  wide.bytes.assign(first, first + values.size() * sizeof(double));
  return wide;
}

}  // namespace dlop::impl::check
