#include "check/judging/compare.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "check/base/text.h"

namespace dlop::impl::check {
namespace {

double allowed_error(const Tensor& expected, Tolerance tolerance) {
  if (tolerance.relative == 0 || expected.size() == 0) return 0;
  double scale = std::max(1.0, std::sqrt(static_cast<double>(tolerance.terms) / expected.size()));
  for (int64_t at = 0; at < expected.size(); ++at) {
    if (const double value = expected.get(at); std::isfinite(value)) scale = std::max(scale, std::abs(value));
  }
  return tolerance.relative * scale;
}

std::optional<std::string> values_difference(const Tensor& got, const Tensor& expected, double allowed) {
  const int64_t width = element_alignment(got.dtype);
  for (int64_t at = 0; at < got.size(); ++at) {
    const double a = got.get(at);
    const double b = expected.get(at);
    const bool same = is_inexact(got.dtype)
                          ? a == b || std::abs(a - b) <= allowed || (std::isnan(a) && std::isnan(b))
                          : std::memcmp(&got.bytes[at * width], &expected.bytes[at * width], width) == 0;
    if (same) continue;
    const int digits = width == 8 ? 17 : 9;
    return text("{} is {:.{}g}, not {:.{}g}", got.scalar_name(at), a, digits, b, digits);
  }
  return {};
}

std::optional<std::string> index_difference(const Tensor& got, const Tensor& expected) {
  if (got.indices.size() != expected.indices.size()) {
    return text("'{}' stores {} entries, not {}", got.name, got.indices.size(), expected.indices.size());
  }
  for (const auto& [part, field] : {std::pair("indptr", &Tensor::indptr), {"indices", &Tensor::indices}}) {
    const auto [a, b] = std::ranges::mismatch(got.*field, expected.*field);
    if (a == (got.*field).end()) continue;
    return text("{}[{}] of '{}' is {}, not {}", part, a - (got.*field).begin(), got.name, *a, *b);
  }
  return {};
}

std::optional<std::string> tensor_difference(const Tensor& got, const Tensor& expected, Tolerance tolerance) {
  if (got.shape != expected.shape) {
    return text("'{}' has the shape {}, not {}", got.name, bracketed(got.shape), bracketed(expected.shape));
  }
  std::optional<std::string> of_indices = index_difference(got, expected);
  if (!of_indices && got.bytes == expected.bytes) return {};
  const double allowed = is_inexact(expected.dtype) ? allowed_error(expected, tolerance) : 0;
  if (!of_indices) return values_difference(got, expected, allowed);
  // One matrix can be stored in many ways.
  if (tolerance.relative > 0) return values_difference(widened(got), widened(expected), allowed);
  return of_indices;
}

}  // namespace

Tolerance rounding(const Tensors& inputs, const Tensors& results) {
  Tolerance tolerance{1e-6};
  for (const Tensors* tensors : {&inputs, &results}) {
    for (const auto& tensor : *tensors) {
      if (!tensor) continue;
      const int bits = tensor->dtype.bits;
      const double steps = bits == 8 ? 1 : bits == 16 ? 8 : 1024;
      tolerance.relative = std::max(tolerance.relative, steps * epsilon(tensor->dtype));
      if (tensors == &inputs) tolerance.terms = std::max(tolerance.terms, tensor->size());
    }
  }
  return tolerance;
}

std::optional<std::string> difference(const Tensors& got, const Tensors& expected, Tolerance tolerance) {
  for (size_t i = 0; i < got.size(); ++i) {
    if (!got[i] || !expected[i]) continue;
    if (auto found = tensor_difference(*got[i], *expected[i], tolerance)) return found;
  }
  return {};
}

}  // namespace dlop::impl::check
