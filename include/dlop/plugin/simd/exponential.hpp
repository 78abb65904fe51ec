// Exponentials, logarithms, and the functions that follow from them.
// IWYU pragma: private, include <dlop/simd.hpp>
#ifndef DLOP_PLUGIN_SIMD_EXPONENTIAL_HPP_
#define DLOP_PLUGIN_SIMD_EXPONENTIAL_HPP_

#include <dlop/plugin/simd/exact.hpp>
#include <dlop/plugin/simd/polynomials.hpp>

namespace dlop::simd {
namespace detail {

inline constexpr double kLn2 = 0.6931471805599453, kLog2E = 1.4426950408889634, kInfinity = __builtin_inf();

template <class V>
constexpr int kFractionBits = kIsF32<V> ? 23 : 52;
// Adding this to a whole number leaves that number, plus the exponent's bias, in the low bits.
template <class V>
constexpr auto kToBits = pick<V>(0x1.8p23 + 127, 0x1.8p52 + 1023);
// ln 2 in two parts. The first is short, so its product with an exponent is exact.
template <class V>
constexpr auto kLn2High = pick<V>(0x1.62e4p-1, 0x1.62e42fefa4p-1);
template <class V>
constexpr auto kLn2Low = pick<V>(0x1.7f7d1cf79abcap-20, -0x1.8432a1b0e2634p-43);

template <int kAt, int kStep, class V, class T, int kCount>
DLOP_INLINE_ V horner(const V& x, const T (&coefficients)[kCount]) {
  if constexpr (kAt + kStep >= kCount) {
    return coefficients[kAt];
  } else {
    return fma(horner<kAt + kStep, kStep>(x, coefficients), x, coefficients[kAt]);
  }
}

// With `kSplit`, the even and the odd terms after the first are two chains, which the CPU overlaps.
template <class Table, bool kSplit = false, class V>
DLOP_INLINE_ V polynomial(const V& x) {
  const auto& coefficients = []() -> auto& {
    if constexpr (kIsF32<V>) {
      return Table::kF32;
    } else {
      return Table::kF64;
    }
  }();
  if constexpr (kSplit) {
    const V square = x * x;
    return fma(fma(horner<2, 2>(square, coefficients), x, horner<1, 2>(square, coefficients)), x,
               coefficients[0]);
  } else {
    return horner<0, 1>(x, coefficients);
  }
}

// The whole number nearest to x * factor, and 2 to that power if it is a normal number.
template <class V>
struct Exponent {
  DLOP_INLINE_ Exponent(const V& x, double factor)
      : shifted(rounded(fma(x, factor, kToBits<V>))), n(rounded(shifted - kToBits<V>)) {}
  DLOP_INLINE_ V power() const { return from_bits<V>(Bits<V>(shifted.raw) << kFractionBits<V>); }

  V shifted;
  V n;
};

// x * 2^n, for a whole n of up to twice the largest exponent.
template <class V>
DLOP_INLINE_ V scaled(const V& x, const V& n) {
  if constexpr (sizeof(V) == 64) {
    V result;
    IsaOf<V>::scale(x.raw, n.raw, result.raw);
    return result;
  } else {
    const Exponent<V> half(n, 0.5);
    return rounded(x * half.power()) * Exponent<V>(n - half.n, 1).power();
  }
}

// For |r| <= ln 2 / 2.
template <class V>
DLOP_INLINE_ V small_expm1(const V& r) {
  return fma(polynomial<Expm1>(r), r * r, r);
}

template <class V>
DLOP_INLINE_ V less_ln2s(const V& x, const V& n) {
  return fma(n, -kLn2Low<V>, rounded(fma(n, -kLn2High<V>, x)));
}

// Beyond these bounds every exponential is 0 or infinite.
template <class V>
DLOP_INLINE_ V in_range(const V& x, double unit = 1) {
  return at_most(at_least(x, pick<V>(-110 * unit, -750 * unit)), pick<V>(110 * unit, 750 * unit));
}

// For an x whose exponential is a normal number.
template <class V>
DLOP_INLINE_ V moderate_expm1(const V& x) {
  const Exponent<V> e(x, kLog2E);
  return fma(small_expm1(less_ln2s(x, e.n)), e.power(), rounded(e.power() - 1));
}

// exp(x) / 2, which is finite for a little longer than exp(x).
template <class V>
DLOP_INLINE_ V half_exp(const V& x) {
  const V bounded = in_range(x), n = Exponent<V>(bounded, kLog2E).n;
  return scaled(1 + small_expm1(less_ln2s(bounded, n)), n - 1);
}

// x as m * 2^exponent with m near 1, and the logarithm of m.
template <class V>
struct Logarithm {
  DLOP_INLINE_ explicit Logarithm(const V& given) : x(given) {
    const auto is_tiny = x < pick<V>(0x1p-126, 0x1p-1022);
    const V normal = where(is_tiny, x * pick<V>(0x1p24, 0x1p54), x);
    // The carry goes into the exponent just where the fraction passes the root of 2.
    const auto root = Bits<V>(V(0.7071067811865476).raw), one = Bits<V>(V(1).raw);
    const Bits<V> biased = (Bits<V>(normal.raw) + (one - root)) >> kFractionBits<V>;
    const V all_whole = pick<V>(0x1p23, 0x1p52);
    exponent =
        from_bits<V>(biased | Bits<V>(all_whole.raw)) -
        where(is_tiny, pick<V>(0x1p23 + 127 + 24, 0x1p52 + 1023 + 54), pick<V>(0x1p23 + 127, 0x1p52 + 1023));
    f = rounded(from_bits<V>(Bits<V>(normal.raw) - (biased << kFractionBits<V>)+one) - 1);
    const V s = f / (f + 2), z = s * s;
    rest = s * fma(polynomial<Log>(z), z, -f);
  }

  // `finite` where x is positive and finite, and else what every logarithm gives.
  DLOP_INLINE_ V or_special(const V& finite) const {
    return where(x > 0 && x < kInfinity, finite,
                 where(x == 0, -kInfinity, where(x < 0, __builtin_nan(""), x)));
  }

  // ln x + a, for a small `a`.
  DLOP_INLINE_ V natural(const V& a) const {
    return or_special(fma(exponent, kLn2High<V>, rounded(f + rounded(rest + fma(exponent, kLn2Low<V>, a)))));
  }

  V x;
  V exponent;
  V f;     // m - 1
  V rest;  // ln m - f
};

// From here on, 1 is lost beside x^2, and exp(-x) beside exp(x).
template <class V>
constexpr auto kHuge = pick<V>(0x1p13, 0x1p28);
inline constexpr int kSaturated = 20;

}  // namespace detail

DLOP_UNARY_(exp) {
  const V bounded = detail::in_range(x), n = detail::Exponent<V>(bounded, detail::kLog2E).n;
  return detail::scaled(1 + detail::small_expm1(detail::less_ln2s(bounded, n)), n);
}

DLOP_UNARY_(exp2) {
  const V bounded = detail::in_range(x, detail::kLog2E), n = rint(bounded);
  return detail::scaled(1 + detail::small_expm1((bounded - n) * detail::kLn2), n);
}

DLOP_UNARY_(expm1) {
  const V moderate = detail::moderate_expm1(detail::at_least(x, -2 * detail::kSaturated));
  return copysign(where(x > 2 * detail::kSaturated, exp(x), moderate), x);
}

DLOP_UNARY_(log) { return detail::Logarithm<V>(x).natural(0); }

DLOP_UNARY_(log2) {
  const detail::Logarithm<V> log(x);
  return log.or_special(log.exponent + fma(log.f, detail::kLog2E, log.rest * detail::kLog2E));
}

DLOP_UNARY_(log10) {
  constexpr double kLog10E = 0.4342944819032518, kHigh = 0x1.344p-2,
                   kRest = 4.605038981195214e-06;  // log10(2) is their sum
  const detail::Logarithm<V> log(x);
  const V low = fma(log.exponent, kRest, log.rest * kLog10E);
  return log.or_special(fma(log.exponent, kHigh, detail::rounded(fma(log.f, kLog10E, low))));
}

DLOP_UNARY_(log1p) {
  const V sum = detail::rounded(1 + x), lost = x - detail::rounded(sum - 1);
  return copysign(detail::Logarithm<V>(sum).natural(lost / sum), x);
}

DLOP_UNARY_(sigmoid) {
  const V odds = exp(-abs(x));
  return where(x < 0, odds, 1) / (1 + odds);
}

DLOP_UNARY_(tanh) {
  const V t = detail::moderate_expm1(-2 * detail::at_most(abs(x), detail::kSaturated));
  return copysign(t / (t + 2), x);
}

DLOP_UNARY_(sinh) {
  const V size = abs(x), t = detail::moderate_expm1(size);
  return copysign(where(size > detail::kSaturated, detail::half_exp(size), 0.5 * (t + t / (t + 1))), x);
}

DLOP_UNARY_(cosh) {
  const V half = detail::half_exp(abs(x));
  return half + 0.25 / half;
}

DLOP_UNARY_(asinh) {
  const V size = abs(x), square = x * x;
  const auto is_huge = size > detail::kHuge<V>;
  return copysign(
      log1p(size + where(is_huge, -1, square / (1 + sqrt(1 + square)))) + where(is_huge, detail::kLn2, 0), x);
}

DLOP_UNARY_(acosh) {
  const V t = where(x < 1, __builtin_nan(""), x - 1);
  const auto is_huge = x > detail::kHuge<V>;
  return log1p(t + where(is_huge, 0, sqrt(fma(t, t, t + t)))) + where(is_huge, detail::kLn2, 0);
}

DLOP_UNARY_(atanh) {
  const V size = where(abs(x) > 1, __builtin_nan(""), abs(x)), twice = size + size;
  return copysign(0.5 * log1p(fma(twice, size / (1 - size), twice)), x);
}

DLOP_UNARY_(erf) {
  const V size = detail::at_most(abs(x), detail::pick<V>(4, 6));
  if constexpr (sizeof(V) == 64 && detail::kIsF32<V>) {
    // Each lane looks up the short polynomial of its piece, which takes half as long.
    using Pieces = detail::ErfPieces;
    const V piece = detail::rounded(fma(size, Pieces::kPerUnit, 0x1p23));
    const V t = fma(detail::rounded(piece - 0x1p23), -Pieces::kWidth, size);
    const auto term = [&](int power) DLOP_INLINE_LAMBDA_ {
      V found;
      detail::IsaOf<V>::look_up(V::load(Pieces::kTerms[power]).raw, piece.raw, found.raw);
      return found;
    };
    return copysign(
        fma(fma(fma(fma(fma(term(5), t, term(4)), t, term(3)), t, term(2)), t, term(1)), t, term(0)), x);
  } else {
    const V t = fma(detail::polynomial<detail::Erf, true>(size), -size, -size);
    // The result is so near 1 where n is large that one part of ln 2 is enough.
    const detail::Exponent<V> e(t, detail::kLog2E);
    const V small = detail::small_expm1(fma(e.n, -detail::kLn2, t));
    return copysign(fma(small, e.power(), detail::rounded(e.power() - 1)), x);
  }
}

DLOP_UNARY_(erfc) {
  using Bits = detail::Bits<V>;
  const V size = detail::at_most(abs(x), detail::pick<V>(10.25, 27.5));
  // The square of the leading half of the bits is exact.
  constexpr int kDropped = detail::kFractionBits<V> / 2 + 1;
  const V high = detail::from_bits<V>(Bits(size.raw) >> kDropped << kDropped);
  const V n = detail::Exponent<V>(-size * size, detail::kLog2E).n;
  const V e = detail::small_expm1(fma(high - size, high + size, detail::less_ln2s(-high * high, n)));
  const V p = detail::polynomial<detail::Erfc>(fma(size / (size + 3), 2, -1));
  const V tail = detail::scaled((1 + detail::rounded(fma(p, e, p + e))) / fma(size, 2, 1), n);
  return where(size < 0.45, 1 - erf(x), where(x < 0, 2 - tail, tail));
}

DLOP_UNARY_(cbrt) {
  const V size = abs(x), guess = exp2(log2(size) * (1.0 / 3));
  const V root = fma(size / (guess * guess) - guess, 1.0 / 3, guess);
  return where(size > 0 && size < detail::kInfinity, copysign(root, x), x);
}

}  // namespace dlop::simd

#endif  // DLOP_PLUGIN_SIMD_EXPONENTIAL_HPP_
