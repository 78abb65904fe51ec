#include "host/helpers/gemm_check.h"

#include <algorithm>

#include "host/helpers/operands.h"

namespace dlop::impl {
namespace {

void check_dtype(const DLTensor& tensor, const char* name, const DLTensor& a,
                 std::initializer_list<DLDataType> choices) {
  if (std::ranges::none_of(choices, [&](DLDataType choice) { return choice == tensor.dtype; })) {
    refuse("'{}' must be {}, since 'a' is {}; got {}", name, describe(choices), describe(a),
           describe(tensor));
  }
}

void check_dtypes(const DLTensor& a, const DLTensor& b, const DLTensor& c) {
  if (a.dtype == kF32 || a.dtype == kF64) {
    check_dtype(b, "b", a, {a.dtype});
    check_dtype(c, "c", a, {a.dtype});
  } else if (is_float(a.dtype)) {
    check_dtype(b, "b", a, {a.dtype});
    check_dtype(c, "c", a, {a.dtype, kF32});
  } else if (is_8_bit_integer(a.dtype)) {
    check_dtype(b, "b", a, {kI8});
    check_dtype(c, "c", a, {kI32, kF32});
  } else if (a.dtype == kF8E4M3 || a.dtype == kF8E5M2) {
    check_dtype(b, "b", a, {kF8E4M3, kF8E5M2});
    check_dtype(c, "c", a, {kF32, kF16, kBf16});
  } else {
    refuse("'a' must be f32, f64, f16, bf16, i8, u8, f8e4m3 or f8e5m2; got {}", describe(a));
  }
}

// Counts from the last dimension, which is 1. Those that a tensor lacks have size 1.
int64_t size_from_end(const DLTensor& tensor, int place) {
  return place <= tensor.ndim ? tensor.shape[tensor.ndim - place] : 1;
}

void check_shapes(const DLTensor& a, const DLTensor& b, const DLTensor& c) {
  for (const auto& [tensor, name] : {std::pair{&a, "a"}, {&b, "b"}, {&c, "c"}}) {
    if (tensor->ndim < 2) refuse("'{}' must have at least 2 dimensions; got {}", name, describe(*tensor));
  }
  if (size_from_end(b, 2) != size_from_end(a, 1)) {
    refuse("'b' must be [..., K={}, N], since 'a' is {}; got {}", size_from_end(a, 1), describe(a),
           describe(b));
  }
  if (size_from_end(c, 2) != size_from_end(a, 2) || size_from_end(c, 1) != size_from_end(b, 1)) {
    refuse("'c' must be [..., M={}, N={}], since 'a' is {} and 'b' is {}; got {}", size_from_end(a, 2),
           size_from_end(b, 1), describe(a), describe(b), describe(c));
  }
  for (int place = 3; place <= std::max({a.ndim, b.ndim, c.ndim}); ++place) {
    int64_t common = 1;
    for (const DLTensor* tensor : {&a, &b, &c}) {
      const int64_t size = size_from_end(*tensor, place);
      if (size != 1 && common != 1 && size != common) {
        refuse("the leading dimensions of 'a', 'b' and 'c' must broadcast; got {}, {} and {}", describe(a),
               describe(b), describe(c));
      }
      if (size != 1) common = size;
    }
  }
}

}  // namespace

CheckedGemm::CheckedGemm(const HelperSite& site, const DlopGemm& request)
    : a(checked_input(site, request.a, "a")),
      b(checked_input(site, request.b, "b")),
      c(checked_output(site, request.c, "c")),
      bias(request.bias != nullptr ? checked_input(site, request.bias, "bias") : View()),
      has_bias(request.bias != nullptr),
      alpha(request.alpha),
      beta(request.beta),
      activation(request.activation) {
  check_dtypes(a, b, c);
  check_shapes(a, b, c);
  check_activation(activation);
  if (has_bias && (bias.dtype != c.dtype || bias.ndim != 1 || bias.shape[0] != size_from_end(c, 1))) {
    refuse("'bias' must be {}[{}], since 'c' is {}; got {}", describe(c.dtype), size_from_end(c, 1),
           describe(c), describe(bias));
  }
  const int rank = std::max({a.ndim, b.ndim, c.ndim});
  for (View* view : {&a, &b, &c}) raise_rank(*view, rank);
}

}  // namespace dlop::impl
