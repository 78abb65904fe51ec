#pragma once

#include <lib_api.h>

#include <bit>
#include <optional>
#include <span>
#include <string>
#include <string_view>

inline bool operator==(DLDataType a, DLDataType b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b);
}
inline bool operator==(DLDevice a, DLDevice b) {
  return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b);
}

namespace dlop::impl {

inline constexpr DLDataType kI8{kDLInt, 8, 1};
inline constexpr DLDataType kU8{kDLUInt, 8, 1};
inline constexpr DLDataType kI32{kDLInt, 32, 1};
inline constexpr DLDataType kI64{kDLInt, 64, 1};
inline constexpr DLDataType kF16{kDLFloat, 16, 1};
inline constexpr DLDataType kBf16{kDLBfloat, 16, 1};
inline constexpr DLDataType kF32{kDLFloat, 32, 1};
inline constexpr DLDataType kF64{kDLFloat, 64, 1};
inline constexpr DLDataType kF8E4M3{kDLFloat8_e4m3fn, 8, 1};
inline constexpr DLDataType kF8E5M2{kDLFloat8_e5m2, 8, 1};

std::span<const DLDataType> all_dtypes();
const char* dtype_name(DLDataType dtype);  // null if unknown
std::optional<DLDataType> dtype_from_name(std::string_view name);

inline int64_t element_bytes(DLDataType dtype) { return dtype.bits / 8; }
inline int64_t element_alignment(DLDataType dtype) {
  return dtype.bits / (dtype.code == kDLComplex ? 16 : 8);
}

// Whether it is f16, bf16, f32 or f64.
inline bool is_float(DLDataType dtype) { return dtype.code == kDLFloat || dtype.code == kDLBfloat; }

inline bool is_8_bit_integer(DLDataType dtype) { return dtype == kI8 || dtype == kU8; }

// For messages; these take any value.
std::string describe(DLDataType dtype);
std::string describe(std::span<const DLDataType> choices);  // "f32, f64 or bf16"
std::string describe(DLDevice device);                      // "cpu", "cuda:1"
std::string device_type_name(int32_t type);

}  // namespace dlop::impl
