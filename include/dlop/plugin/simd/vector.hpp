// A vector of floats or doubles, with its arithmetic, loads and stores.
// IWYU pragma: private, include <dlop/simd.hpp>
#ifndef DLOP_PLUGIN_SIMD_VECTOR_HPP_
#define DLOP_PLUGIN_SIMD_VECTOR_HPP_

#include <dlop/plugin/simd/instructions.hpp>

namespace dlop::simd {

// The result of a comparison, for `where`.
template <class T, int kBytes>
struct Mask {
  using Raw = detail::Raw<std::conditional_t<sizeof(T) == 4, int32_t, int64_t>, kBytes>;

  DLOP_INLINE_ explicit Mask(const Raw& lanes) : raw(lanes) {}
  DLOP_INLINE_ Mask(const Mask& other)
      : raw(other.raw) {}  // NOLINT(modernize-use-equals-default): see Vector's
  Mask& operator=(const Mask&) = default;

  friend DLOP_INLINE_ Mask operator&&(const Mask& a, const Mask& b) { return Mask(a.raw & b.raw); }
  friend DLOP_INLINE_ Mask operator||(const Mask& a, const Mask& b) { return Mask(a.raw | b.raw); }
  friend DLOP_INLINE_ Mask operator!(const Mask& a) { return Mask(~a.raw); }
  template <class Never = void>
  explicit operator bool() const {
    static_assert(sizeof(Never*) == 0, "dlop: a vector's lanes differ, so branch with where(), not if or ?:");
    return false;
  }

  Raw raw;  // each lane is all ones or all zeros
};

// `T` is float or double. A number converts to a vector that has it in every lane.
template <class T, int kBytes>
struct Vector {
  using Lane = T;
  using Raw = detail::Raw<T, kBytes>;
  static constexpr int kLanes = kBytes / sizeof(T);

  DLOP_INLINE_ Vector() : raw{} {}
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Wide<Number>>>>
  DLOP_INLINE_ Vector(Number value) {
    Isa::fill(static_cast<T>(value), raw);
  }
  DLOP_INLINE_ explicit Vector(const Raw& lanes) : raw(lanes) {}
  // Not trivial, so that a vector goes through memory to a function that was not inlined, whatever its
  // target.
  DLOP_INLINE_ Vector(const Vector& other) : raw(other.raw) {}  // NOLINT(modernize-use-equals-default)
  Vector& operator=(const Vector&) = default;

  // Converts `count` elements of any real type, at any address. The other lanes are 0.
  template <class Element>
  static DLOP_INLINE_ Vector load(const Element* from, int64_t count = kLanes) {
    Stored<Element> stored;
    if (count >= kLanes) {
      __builtin_memcpy(&stored, from, sizeof stored);
    } else if constexpr (kBytes == 64 && sizeof stored >= 16 && sizeof stored <= 64) {
      Isa::load_part(from, static_cast<size_t>(count) * sizeof(Element), stored);
    } else {
      stored = Stored<Element>{};
      __builtin_memcpy(&stored, from, static_cast<size_t>(count) * sizeof(Element));
    }
    return decode<Element>(stored);
  }

  // Rounds the first `count` lanes to float, double, f16 or bf16, and writes no more than those.
  template <class Element>
  DLOP_INLINE_ void store(Element* to, int64_t count = kLanes) const {
    static_assert(std::is_floating_point_v<Wide<Element>> && !std::is_const_v<Element>,
                  "dlop: a vector is stored to float, double, f16 or bf16 elements that are not const");
    Stored<Element> stored;
    encode<Element>(stored);
    if (count >= kLanes) {
      __builtin_memcpy(static_cast<void*>(to), &stored, sizeof stored);
    } else if constexpr (kBytes == 64 && sizeof stored <= 64) {
      Isa::store_part(stored, to, static_cast<size_t>(count) * sizeof(Element));
    } else {
      __builtin_memcpy(static_cast<void*>(to), &stored, static_cast<size_t>(count) * sizeof(Element));
    }
  }

  // 0, 1, 2 and so on.
  static DLOP_INLINE_ Vector lane_numbers() {
    constexpr T kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(kNumbers);
  }

  DLOP_INLINE_ T operator[](int lane) const { return raw[lane]; }

  friend DLOP_INLINE_ Vector operator-(const Vector& a) { return Vector(-a.raw); }
#define DLOP_ARITHMETIC_(op)                                                 \
  friend DLOP_INLINE_ Vector operator op(const Vector& a, const Vector& b) { \
    return Vector(a.raw op b.raw);                                           \
  }                                                                          \
  friend DLOP_INLINE_ Vector& operator op## = (Vector & a, const Vector& b) { return a = a op b; }
  DLOP_ARITHMETIC_(+)
  DLOP_ARITHMETIC_(-)
  DLOP_ARITHMETIC_(*)
  DLOP_ARITHMETIC_(/)
#undef DLOP_ARITHMETIC_

#define DLOP_COMPARISON_(op, how, first, second)                                      \
  friend DLOP_INLINE_ Mask<T, kBytes> operator op(const Vector& a, const Vector& b) { \
    typename Mask<T, kBytes>::Raw lanes;                                              \
    Isa::how((first).raw, (second).raw, lanes);                                       \
    return Mask<T, kBytes>(lanes);                                                    \
  }
  DLOP_COMPARISON_(<, less, a, b)
  DLOP_COMPARISON_(>, less, b, a)
  DLOP_COMPARISON_(<=, less_equal, a, b)
  DLOP_COMPARISON_(>=, less_equal, b, a)
  DLOP_COMPARISON_(==, equal, a, b)
#undef DLOP_COMPARISON_
  friend DLOP_INLINE_ Mask<T, kBytes> operator!=(const Vector& a, const Vector& b) { return !(a == b); }

  Raw raw;

 private:
  using Isa = detail::Isa<kBytes>;
  using Words = detail::Raw<uint32_t, kBytes>;
  template <class Element>
  using Word = std::conditional_t<std::is_class_v<Element>, uint16_t,
                                  std::conditional_t<std::is_same_v<Element, bool>, uint8_t, Element>>;
  template <class Element>
  using Stored = detail::Raw<Word<Element>, kLanes * sizeof(Element)>;

  template <class Element>
  static DLOP_INLINE_ Vector decode(const Stored<Element>& stored) {
    static_assert(std::is_arithmetic_v<Wide<Element>>, "dlop: a vector is loaded from real numbers");
    Vector result;
    if constexpr (!std::is_class_v<Element>) {
      result.raw = __builtin_convertvector(stored, Raw);
    } else if constexpr (sizeof(T) == 4 && std::is_same_v<Element, bf16>) {
      Words words;
      if constexpr (Isa::kIsAvx) {
        Isa::widen(stored, words);
      } else {
        words = __builtin_convertvector(stored, Words);
      }
      result.raw = Raw(words << 16);
    } else if constexpr (sizeof(T) == 4 && Isa::kIsAvx) {
      Isa::from_f16(stored, result.raw);
    } else {
      for (int i = 0; i < kLanes; ++i)
        result.raw[i] = float(dlop::detail::bit_cast<Element>(uint16_t{stored[i]}));
    }
    return result;
  }

  template <class Element>
  DLOP_INLINE_ void encode(Stored<Element>& stored) const {
    if constexpr (!std::is_class_v<Element>) {
      stored = __builtin_convertvector(raw, Stored<Element>);
    } else if constexpr (sizeof(T) == 4 && std::is_same_v<Element, bf16>) {
      const auto bits = Words(raw);
      Words words;
      Isa::choose((*this == *this).raw, Words(bits + 0x7fff + (bits >> 16 & 1)), Words(bits | 0x400000),
                  words);
      if constexpr (Isa::kIsAvx) {
        Isa::narrow(Words(words >> 16), stored);
      } else {
        stored = __builtin_convertvector(words >> 16, Stored<Element>);
      }
    } else if constexpr (sizeof(T) == 4 && Isa::kIsAvx) {
      Isa::to_f16(raw, stored);
    } else {
      stored = Stored<Element>{};
      for (int i = 0; i < kLanes; ++i) stored[i] = Element(static_cast<float>(raw[i])).bits;
    }
  }
};

namespace detail {

template <class V>
struct IsVector : std::false_type {};
template <class T, int kBytes>
struct IsVector<Vector<T, kBytes>> : std::true_type {
  using Type = Vector<T, kBytes>;
  using Isa = detail::Isa<kBytes>;
};

// The first vector type among some operands, of which the others may be numbers.
template <class A, class B = void, class C = void>
using VectorIn = typename IsVector<
    std::conditional_t<IsVector<A>::value, A, std::conditional_t<IsVector<B>::value, B, C>>>::Type;

template <class V>
using IsaOf = typename IsVector<V>::Isa;
template <class V>
constexpr bool kIsF32 = sizeof(typename V::Lane) == 4;
template <class V>
using Bits = Raw<std::conditional_t<kIsF32<V>, uint32_t, uint64_t>, sizeof(V)>;

// The number for V's precision.
template <class V>
constexpr typename V::Lane pick(double for_f32, double for_f64) {
  return static_cast<typename V::Lane>(kIsF32<V> ? for_f32 : for_f64);
}

template <class V>
DLOP_INLINE_ V from_bits(const Bits<V>& bits) {
  return V(typename V::Raw(bits));
}

// Hides a value, so that -ffast-math cannot undo a rounding that it went through.
template <class V>
DLOP_INLINE_ V rounded(V x) {
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__)
  __asm__("" : "+m"(x.raw));
#endif
  return x;
}

}  // namespace detail

// `then` in the lanes where `mask` holds, and `otherwise` in the rest.
template <class T, int kBytes, class A, class B>
DLOP_INLINE_ Vector<T, kBytes> where(const Mask<T, kBytes>& mask, const A& then, const B& otherwise) {
  using V = Vector<T, kBytes>;
  V result;
  detail::Isa<kBytes>::choose(mask.raw, V(then).raw, V(otherwise).raw, result.raw);
  return result;
}

template <class T, int kBytes>
DLOP_INLINE_ bool any(const Mask<T, kBytes>& mask) {
  if constexpr (kBytes > 16) {
    typename Mask<T, kBytes / 2>::Raw halves[2];
    __builtin_memcpy(halves, &mask.raw, kBytes);
    return any(Mask<T, kBytes / 2>(halves[0] | halves[1]));
  } else {
    const auto words = detail::Raw<uint64_t, 16>(mask.raw);
    return (words[0] | words[1]) != 0;
  }
}

}  // namespace dlop::simd

#endif  // DLOP_PLUGIN_SIMD_VECTOR_HPP_
