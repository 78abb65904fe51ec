// The 16-bit floats, for host and CUDA device code. Arithmetic on them is done in float.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_HALF_HPP_
#define DLOP_PLUGIN_HALF_HPP_

#include <stdint.h>

#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define DLOP_HOST_DEVICE __host__ __device__
#else
#define DLOP_HOST_DEVICE
#endif

namespace dlop {
namespace detail {

template <class To, class From>
DLOP_HOST_DEVICE inline To bit_cast(From from) {
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

}  // namespace detail

// NOLINTBEGIN(bugprone-macro-parentheses): it is a type
#define DLOP_ASSIGNMENTS_(Half)                                                            \
  DLOP_HOST_DEVICE Half& operator=(float value) { return bits = Half(value).bits, *this; } \
  DLOP_HOST_DEVICE Half& operator+=(float value) { return *this = *this + value; }         \
  DLOP_HOST_DEVICE Half& operator-=(float value) { return *this = *this - value; }         \
  DLOP_HOST_DEVICE Half& operator*=(float value) { return *this = *this * value; }         \
  DLOP_HOST_DEVICE Half& operator/=(float value) { return *this = *this / value; }
// NOLINTEND(bugprone-macro-parentheses)

// IEEE binary16. Conversion from float rounds to nearest, ties to even.
struct f16 {
  uint16_t bits;

  f16() = default;
  DLOP_ASSIGNMENTS_(f16)
  DLOP_HOST_DEVICE explicit f16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto whole = detail::bit_cast<uint32_t>(value);
    const uint32_t size = whole & 0x7fffffff;
    // Adding 0.5 leaves a subnormal's bits, rounded, at the bottom of the float.
    const uint32_t subnormal = detail::bit_cast<uint32_t>(detail::bit_cast<float>(size) + 0.5f) - 0x3f000000;
    const uint32_t normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t beyond = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    const uint32_t finite = size < 0x38800000 ? subnormal : normal;
    bits = static_cast<uint16_t>((whole >> 16 & 0x8000) | (size < 0x47800000 ? finite : beyond));
#endif
  }
  DLOP_HOST_DEVICE operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const uint32_t size = bits & 0x7fffu;
    const auto subnormal = detail::bit_cast<uint32_t>(static_cast<float>(static_cast<int>(size)) * 0x1p-24f);
    const uint32_t normal = (size << 13) + (size < 0x7c00 ? 0x38000000 : 0x70000000);
    return detail::bit_cast<float>((bits & 0x8000u) << 16 | (size < 0x400 ? subnormal : normal));
#endif
  }
};

// The top half of a float. Conversion from float rounds to nearest, ties to even.
struct bf16 {
  uint16_t bits;

  bf16() = default;
  DLOP_ASSIGNMENTS_(bf16)
  DLOP_HOST_DEVICE explicit bf16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto whole = detail::bit_cast<uint32_t>(value);
    const bool nan = (whole & 0x7fffffff) > 0x7f800000;
    bits = static_cast<uint16_t>((nan ? whole | 0x400000 : whole + 0x7fff + (whole >> 16 & 1)) >> 16);
#endif
  }
  DLOP_HOST_DEVICE operator float() const { return detail::bit_cast<float>(uint32_t{bits} << 16); }
};

#undef DLOP_ASSIGNMENTS_

// The type to compute in: float for f16 and bf16, and otherwise T.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, f16> || std::is_same_v<T, bf16>, float, T>;

}  // namespace dlop

#endif  // DLOP_PLUGIN_HALF_HPP_
