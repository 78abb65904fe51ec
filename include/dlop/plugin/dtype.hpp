// Dtypes as values, and the step from a dtype to its C++ type.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_DTYPE_HPP_
#define DLOP_PLUGIN_DTYPE_HPP_

#include <dlop/plugin/error.hpp>
#include <dlop/plugin/half.hpp>

namespace dlop {

// The FP8 types, as storage only.
struct f8e4m3 {
  uint8_t bits;
};
struct f8e5m2 {
  uint8_t bits;
};

struct DType : DLDataType {
  constexpr DType(DLDataType dtype) : DLDataType(dtype) {}

  constexpr size_t bytes() const { return bits / 8; }

  // As in signatures, such as "bf16".
  __attribute__((cold)) const char* name() const {
    switch (code) {
      case kDLInt:
        return bits == 8 ? "i8" : bits == 16 ? "i16" : bits == 32 ? "i32" : "i64";
      case kDLUInt:
        return bits == 8 ? "u8" : bits == 16 ? "u16" : bits == 32 ? "u32" : "u64";
      case kDLFloat:
        return bits == 16 ? "f16" : bits == 32 ? "f32" : "f64";
      case kDLComplex:
        return bits == 64 ? "c64" : "c128";
      case kDLBfloat:
        return "bf16";
      case kDLBool:
        return "bool";
      case kDLFloat8_e4m3fn:
        return "f8e4m3";
      case kDLFloat8_e5m2:
        return "f8e5m2";
      default:
        return "an unknown dtype";
    }
  }

  friend constexpr bool operator==(DType a, DType b) { return a.code == b.code && a.bits == b.bits; }
  friend constexpr bool operator!=(DType a, DType b) { return !(a == b); }
};

namespace detail {

// Recognises std::complex and its CUDA likenesses without their headers.
template <class T, class = void>
constexpr bool kIsComplex = false;
template <class T>
inline constexpr bool kIsComplex<T, std::void_t<decltype(T().imag())>> =
    std::is_floating_point_v<typename T::value_type>;

template <class T>
constexpr DLDataType make_dtype() {
  constexpr int code = std::is_same_v<T, bool>                                 ? kDLBool
                       : std::is_integral_v<T> && std::is_signed_v<T>          ? kDLInt
                       : std::is_integral_v<T>                                 ? kDLUInt
                       : std::is_same_v<T, bf16>                               ? kDLBfloat
                       : std::is_floating_point_v<Wide<T>> && (sizeof(T) <= 8) ? kDLFloat
                       : std::is_same_v<T, f8e4m3>                             ? kDLFloat8_e4m3fn
                       : std::is_same_v<T, f8e5m2>                             ? kDLFloat8_e5m2
                       : kIsComplex<T>                                         ? kDLComplex
                                                                               : -1;
  static_assert(code >= 0,
                "dlop: this type has no dtype. Use bool, an integer, dlop::f16, dlop::bf16, float, double, "
                "std::complex, dlop::f8e4m3 or dlop::f8e5m2");
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * sizeof(T)), 1};
}

}  // namespace detail

template <class T>
constexpr DType dtype_of() {
  return detail::make_dtype<std::remove_cv_t<T>>();
}

// Calls `body(T{})` for the T among `Types` that has this dtype, and fails the call if none has.
template <class... Types, class Body>
void dispatch(DType dtype, Body&& body) {
  const bool found = ((dtype == dtype_of<Types>() && (static_cast<void>(body(Types{})), true)) || ...);
  if (!found) fail(DLOP_UNSUPPORTED, "the kernel has no code for %s", dtype.name());
}

template <class Body>
void dispatch_float(DType dtype, Body&& body) {
  dispatch<float, double, f16, bf16>(dtype, body);
}

}  // namespace dlop

#endif  // DLOP_PLUGIN_DTYPE_HPP_
