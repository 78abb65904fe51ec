// Circular functions and powers. Rare arguments go to the C library, one lane at a time.
// IWYU pragma: private, include <dlop/simd.hpp>
#ifndef DLOP_PLUGIN_SIMD_TRIGONOMETRIC_HPP_
#define DLOP_PLUGIN_SIMD_TRIGONOMETRIC_HPP_

#include <dlop/plugin/simd/exponential.hpp>

namespace dlop::simd {
namespace detail {

inline constexpr double kPi = 3.141592653589793;

// `result`, with `function(lane)` in the lanes of `mask`.
template <class T, int kBytes, class Function>
DLOP_INLINE_ Vector<T, kBytes> patched(Vector<T, kBytes> result, const Mask<T, kBytes>& mask,
                                       Function function) {
  if (__builtin_expect(any(mask), 0)) {
#pragma GCC unroll 1
    for (int i = 0; i < result.kLanes; ++i) {
      if (mask.raw[i] != 0) result.raw[i] = static_cast<T>(function(i));
    }
  }
  return result;
}

// `function` of two vectors, computed in double.
template <class V, class Function>
DLOP_INLINE_ V in_double(const V& a, const V& b, Function function) {
  if constexpr (kIsF32<V>) {
    using D = Vector<double, sizeof(V)>;
    float first[V::kLanes], second[V::kLanes];
    a.store(first);
    b.store(second);
    const D low = function(D::load(first), D::load(second));
    const D high = function(D::load(first + D::kLanes), D::load(second + D::kLanes));
    Raw<double, 2 * sizeof(V)> both;
    __builtin_memcpy(&both, &low.raw, sizeof(V));
    __builtin_memcpy(reinterpret_cast<char*>(&both) + sizeof(V), &high.raw, sizeof(V));
    return V(__builtin_convertvector(both, typename V::Raw));
  } else {
    return function(a, b);
  }
}

// |x| as a number of quarter turns and a remainder, of which it has the sine and the cosine.
template <class V>
struct Angle {
  // Beyond this, an f32's count of turns is so coarse that the remainder leaves the polynomials' range.
  static constexpr double kLargest = kIsF32<V> ? 0x1p19 : 0x1p20;

  DLOP_INLINE_ explicit Angle(const V& x) {
    // The bias in the low bits is 3 modulo 4.
    const Exponent<V> turns(abs(x), 2 / kPi);
    quarters = Bits<V>(turns.shifted.raw) + 1;
    // Each part of pi / 2 but the last has 33 bits, so its product is exact.
    const V r = in_double(abs(x), turns.n, [](auto rest, const auto& n) DLOP_INLINE_LAMBDA_ {
      rest = rounded(fma(n, -0x1.921fb544p+0, rest));
      if constexpr (kIsF32<V>) {
        return fma(n, -0x1.0b4611a626331p-34, rest);
      } else {
        const auto second = rounded(fma(n, -0x1.0b4611a6p-34, rest));
        const auto lost = fma(n, -0x1.0b4611a6p-34, rounded(rest - second));
        return second + rounded(fma(n, -0x1.b839a252049c1p-104, rounded(fma(n, -0x1.3198a2ep-69, lost))));
      }
    });
    const V z = r * r;
    sine = fma(polynomial<Sin>(z) * z, r, r);
    cosine = fma(polynomial<Cos>(z), z, 1);
  }

  // The sine of |x| plus `more` quarter turns.
  DLOP_INLINE_ V turned(unsigned more) const {
    using M = decltype(sine < sine);
    const Bits<V> all = quarters + more;
    const V size = where(M(typename M::Raw(-(all & 1))), cosine, sine);
    return from_bits<V>(Bits<V>(size.raw) ^ (all >> 1 << (8 * sizeof(typename V::Lane) - 1)));
  }

  Bits<V> quarters;
  V sine;
  V cosine;
};

// `value`, negated where x is negative.
template <class V>
DLOP_INLINE_ V odd(const V& value, const V& x) {
  return from_bits<V>(Bits<V>(value.raw) ^ Bits<V>(copysign(0, x).raw));
}

}  // namespace detail

DLOP_UNARY_(sin) {
  const detail::Angle<V> angle(x);
  return detail::patched(detail::odd(angle.turned(0), x), abs(x) > angle.kLargest,
                         [&](int i) { return __builtin_sin(x[i]); });
}

DLOP_UNARY_(cos) {
  const detail::Angle<V> angle(x);
  return detail::patched(angle.turned(1), abs(x) > angle.kLargest,
                         [&](int i) { return __builtin_cos(x[i]); });
}

DLOP_UNARY_(tan) {
  const detail::Angle<V> angle(x);
  return detail::patched(detail::odd(angle.turned(0) / angle.turned(1), x), abs(x) > angle.kLargest,
                         [&](int i) { return __builtin_tan(x[i]); });
}

DLOP_BINARY_(atan2) {
  const V y = first, x = second, up = abs(y), across = abs(x);
  const auto is_steep = up > across;
  const V ratio = where(is_steep, across, up) / where(is_steep, up, across);
  const V a = where(up == across, where(up == 0, 0, 1), ratio), z = a * a;
  V angle = fma(detail::polynomial<detail::Atan, true>(z) * z, a, a);
  angle = where(is_steep, detail::kPi / 2 - angle, angle);
  return copysign(where(copysign(1, x) < 0, detail::kPi - angle, angle), y);
}

DLOP_UNARY_(atan) { return atan2(x, 1); }

namespace detail {

// sqrt(1 - x^2), with no cancellation near 1.
template <class V>
DLOP_INLINE_ V other_leg(const V& x) {
  const V gap = 1 - abs(x);
  return sqrt(where(gap < 0.5, fma(gap, abs(x), gap), fma(x, -x, 1)));
}

}  // namespace detail

DLOP_UNARY_(asin) { return atan2(x, detail::other_leg(x)); }
DLOP_UNARY_(acos) { return atan2(detail::other_leg(x), x); }

DLOP_BINARY_(hypot) {
  const V a = abs(V(first)), b = abs(V(second)), larger = max(a, b), ratio = min(a, b) / larger;
  const V finite = where(larger == 0, 0, larger * sqrt(fma(ratio, ratio, 1)));
  return where(a == detail::kInfinity || b == detail::kInfinity, detail::kInfinity, finite);
}

DLOP_BINARY_(pow) {
  const V x = first, y = second;
  V result = __builtin_nan("");
  if constexpr (detail::kIsF32<V>)
    result = detail::in_double(x, y, [](const auto& base, const auto& power) DLOP_INLINE_LAMBDA_ {
      return exp2(power * log2(base));
    });
  // NOLINTNEXTLINE(misc-redundant-expression)
  return detail::patched(result, result != result || copysign(1, x) < 0,
                         [&](int i) { return __builtin_pow(x[i], y[i]); });
}

DLOP_BINARY_(fmod) {
  const V x = first, y = second;
  return detail::patched(x, !(abs(x) < abs(y)), [&](int i) { return __builtin_fmod(x[i], y[i]); });
}

}  // namespace dlop::simd

#endif  // DLOP_PLUGIN_SIMD_TRIGONOMETRIC_HPP_
