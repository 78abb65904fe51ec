// Floats of 16 and 8 bits. Conversions have no branches, so loops over them become vector code.
#pragma once

#include <bit>
#include <cstdint>
#include <dlop/plugin/half.hpp>

#include "base/dtype.h"

namespace dlop::impl::cpu {

using Bf16 = dlop::bf16;
using F16 = dlop::f16;

inline float widen_f16_bits(int32_t bits) { return std::bit_cast<F16>(static_cast<uint16_t>(bits)); }

struct F8E5M2 {
  explicit operator float() const { return widen_f16_bits(bits << 8); }

  uint8_t bits;
};

struct F8E4M3 {
  explicit operator float() const {
    const int32_t size = bits & 0x7f;
    return widen_f16_bits((size == 0x7f ? 0x7e00 : size << 7) | (bits & 0x80) << 8) * 256;
  }

  uint8_t bits;
};

// Converts between any two element types, by way of float if either is narrow.
template <typename To, typename From>
To convert(From value) {
  if constexpr (std::is_class_v<From> || std::is_class_v<To>) {
    return static_cast<To>(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

// Calls `code` with a value of the element type of `dtype`, which is f16, bf16, f32 or f64.
template <typename Code>
void with_float_type(DLDataType dtype, const Code& code) {
  if (dtype == kF32) return code(float{});
  if (dtype == kF64) return code(double{});
  return dtype == kF16 ? code(F16{}) : code(Bf16{});
}

}  // namespace dlop::impl::cpu
