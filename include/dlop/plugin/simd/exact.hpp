// The functions of a vector that round once at most, and those that reduce it to one number.
// IWYU pragma: private, include <dlop/simd.hpp>
#ifndef DLOP_PLUGIN_SIMD_EXACT_HPP_
#define DLOP_PLUGIN_SIMD_EXACT_HPP_

#include <dlop/plugin/simd/vector.hpp>

// These start the definition of a function of one vector `x`, and of two operands, of which one may be a
// number.
#define DLOP_UNARY_(name) \
  template <class V>      \
  DLOP_INLINE_ detail::VectorIn<V> name(const V& x)
#define DLOP_BINARY_(name)                                      \
  template <class A, class B, class V = detail::VectorIn<A, B>> \
  DLOP_INLINE_ V name(const A& first, const B& second)

namespace dlop::simd {

DLOP_UNARY_(abs) { return detail::from_bits<V>(detail::Bits<V>(x.raw) & (~detail::Bits<V>{} >> 1)); }

DLOP_UNARY_(fabs) { return abs(x); }

DLOP_BINARY_(copysign) {
  using Bits = detail::Bits<V>;
  const Bits sign = ~(~Bits{} >> 1);
  return detail::from_bits<V>((Bits(V(first).raw) & ~sign) | (Bits(V(second).raw) & sign));
}

// a * b + c. It rounds once with AVX2 and AVX-512, and may round twice elsewhere.
template <class A, class B, class C, class V = detail::VectorIn<A, B, C>>
DLOP_INLINE_ V fma(const A& a, const B& b, const C& c) {
  if constexpr (detail::IsaOf<V>::kIsAvx) {
    V result;
    detail::IsaOf<V>::fma(V(a).raw, V(b).raw, V(c).raw, result.raw);
    return result;
  } else {
    return V(a) * V(b) + V(c);
  }
}

DLOP_UNARY_(sqrt) {
  V result;
  if constexpr (detail::IsaOf<V>::kIsAvx) {
    detail::IsaOf<V>::sqrt(x.raw, result.raw);
  } else {
    for (int i = 0; i < V::kLanes; ++i) {
      if constexpr (detail::kIsF32<V>) {
        result.raw[i] = __builtin_sqrtf(x[i]);
      } else {
        result.raw[i] = __builtin_sqrt(x[i]);
      }
    }
  }
  return result;
}

namespace detail {

// These two let a NaN in `x` through, and ignore one in `bound`.
template <class V>
DLOP_INLINE_ V at_least(const V& x, const VectorIn<V>& bound) {
  if constexpr (IsaOf<V>::kIsAvx) {
    V result;
    IsaOf<V>::larger(bound.raw, x.raw, result.raw);
    return result;
  } else {
    return where(bound > x, bound, x);
  }
}

template <class V>
DLOP_INLINE_ V at_most(const V& x, const VectorIn<V>& bound) {
  if constexpr (IsaOf<V>::kIsAvx) {
    V result;
    IsaOf<V>::smaller(bound.raw, x.raw, result.raw);
    return result;
  } else {
    return where(bound < x, bound, x);
  }
}

template <Rounding kHow, class V>
DLOP_INLINE_ V whole(const V& x) {
  V result;
  if constexpr (IsaOf<V>::kIsAvx) {
    IsaOf<V>::template round<kHow>(x.raw, result.raw);
    return result;
  } else {
    const V size = abs(x), all_whole = pick<V>(0x1p23, 0x1p52);
    result = where(size < all_whole, rounded(size + all_whole) - all_whole, size);
    if (kHow == Rounding::kTowardZero) result -= where(result > size, 1, 0);
    result = copysign(result, x);
    if (kHow == Rounding::kDown) result -= where(result > x, 1, 0);
    if (kHow == Rounding::kUp) result += where(result < x, 1, 0);
    return copysign(result, x);
  }
}

template <class T, int kBytes, class Combine>
DLOP_INLINE_ T fold(const Vector<T, kBytes>& x, const Combine& combine) {
  if constexpr (kBytes > 16) {
    Raw<T, kBytes / 2> halves[2];
    __builtin_memcpy(halves, &x.raw, kBytes);
    using Half = Vector<T, kBytes / 2>;
    return fold(combine(Half(halves[0]), Half(halves[1])), combine);
  } else if constexpr (sizeof(T) == 4) {
    using V = Vector<T, 16>;
    const V pairs = combine(x, V(Raw<T, 16>{x[2], x[3], x[2], x[3]}));
    return combine(pairs, V(pairs[1]))[0];
  } else {
    return combine(x, Vector<T, 16>(x[1]))[0];
  }
}

}  // namespace detail

// `rint` goes to the nearest whole number, with ties to even.
DLOP_UNARY_(rint) { return detail::whole<detail::Rounding::kNearest>(x); }
DLOP_UNARY_(floor) { return detail::whole<detail::Rounding::kDown>(x); }
DLOP_UNARY_(ceil) { return detail::whole<detail::Rounding::kUp>(x); }
DLOP_UNARY_(trunc) { return detail::whole<detail::Rounding::kTowardZero>(x); }

// NaN if either is, as in NumPy and PyTorch.
DLOP_BINARY_(max) { return where(V(second) == V(second), detail::at_least(V(first), second), second); }
DLOP_BINARY_(min) { return where(V(second) == V(second), detail::at_most(V(first), second), second); }

namespace detail {

#define DLOP_REDUCTION_(Name, identity, result)               \
  struct Name {                                               \
    static constexpr double kIdentity = identity;             \
    template <class V>                                        \
    DLOP_INLINE_ V operator()(const V& a, const V& b) const { \
      return result;                                          \
    }                                                         \
  };
DLOP_REDUCTION_(Sum, 0, a + b)
DLOP_REDUCTION_(Max, -__builtin_inf(), max(a, b))
DLOP_REDUCTION_(Min, __builtin_inf(), min(a, b))
#undef DLOP_REDUCTION_

}  // namespace detail

template <class T, int kBytes>
DLOP_INLINE_ T reduce_sum(const Vector<T, kBytes>& x) {
  return detail::fold(x, detail::Sum());
}
template <class T, int kBytes>
DLOP_INLINE_ T reduce_max(const Vector<T, kBytes>& x) {
  return detail::fold(x, detail::Max());
}
template <class T, int kBytes>
DLOP_INLINE_ T reduce_min(const Vector<T, kBytes>& x) {
  return detail::fold(x, detail::Min());
}

}  // namespace dlop::simd

#endif  // DLOP_PLUGIN_SIMD_EXACT_HPP_
