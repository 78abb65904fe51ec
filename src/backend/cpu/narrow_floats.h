// Floats of 16 and 8 bits. Conversions have no branches, so loops over them become vector code.
#pragma once

#include <bit>
#include <cstdint>

#include "base/dtype.h"

namespace dlop::impl::cpu {

struct Bf16 {
  Bf16() = default;
  explicit Bf16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = wide + 0x7fff + (wide >> 16 & 1);
    bits = static_cast<uint16_t>(((wide & 0x7fffffff) > 0x7f800000 ? wide | 0x400000 : rounded) >> 16);
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

struct F16 {
  F16() = default;
  explicit F16(float value) {
    const auto wide = std::bit_cast<int32_t>(value);
    const int32_t size = wide & 0x7fffffff;
    // Adding a half leaves a subnormal's bits, rounded, at the end of the float.
    const int32_t subnormal = std::bit_cast<int32_t>(std::bit_cast<float>(size) + 0.5F) & 0x7ff;
    const int32_t normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const int32_t beyond = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    const int32_t finite = size < (113 << 23) ? subnormal : normal;
    bits = static_cast<uint16_t>((size >= (143 << 23) ? beyond : finite) | (wide >> 16 & 0x8000));
  }
  explicit operator float() const { return widen(bits); }

  static float widen(int32_t half) {
    const int32_t size = half & 0x7fff;
    const auto subnormal = std::bit_cast<int32_t>(static_cast<float>(size) * 0x1p-24F);
    const int32_t normal = (size << 13) + (size >= 0x7c00 ? 224 << 23 : 112 << 23);
    return std::bit_cast<float>((size < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
  }

  uint16_t bits;
};

struct F8E5M2 {
  explicit operator float() const { return F16::widen(bits << 8); }

  uint8_t bits;
};

struct F8E4M3 {
  explicit operator float() const {
    const int32_t size = bits & 0x7f;
    return F16::widen((size == 0x7f ? 0x7e00 : size << 7) | (bits & 0x80) << 8) * 256;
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
