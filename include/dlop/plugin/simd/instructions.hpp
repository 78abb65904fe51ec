// What each instruction set does in its own way. All else in the layer is the compiler's generic vector code.
//
// GCC fixes the form of a comparison or a broadcast before it inlines, so those too are here, in functions
// that name their target. Vectors go by reference, since how one is passed by value depends on the target.
// The rest is assembly, since <immintrin.h> takes longer to compile than a whole plugin.
// IWYU pragma: private, include <dlop/simd.hpp>
#ifndef DLOP_PLUGIN_SIMD_INSTRUCTIONS_HPP_
#define DLOP_PLUGIN_SIMD_INSTRUCTIONS_HPP_

#include <dlop/plugin/cpu.h>

#include <dlop/plugin/half.hpp>

// What such a function calls on vectors must be marked too, or GCC may leave the instructions below as calls.
#define DLOP_INLINE_ inline __attribute__((always_inline))
#define DLOP_INLINE_LAMBDA_ __attribute__((always_inline))

namespace dlop::simd::detail {

template <class T, int kBytes>
struct RawOf {
  typedef T Type
      __attribute__((vector_size(kBytes)));  // NOLINT(modernize-use-using): GCC would drop the size
};
template <class T, int kBytes>
using Raw = typename RawOf<T, kBytes>::Type;

// As the low bits of the operand of vroundps.
enum class Rounding { kNearest, kDown, kUp, kTowardZero };

#define DLOP_GENERIC_(...)                                                       \
  template <class T, class R>                                                    \
  __VA_ARGS__ static void fill(T value, R& to) {                                 \
    to = value - R{};                                                            \
  }                                                                              \
  template <class R, class M>                                                    \
  __VA_ARGS__ static void less(const R& a, const R& b, M& to) {                  \
    to = M(a < b);                                                               \
  }                                                                              \
  template <class R, class M>                                                    \
  __VA_ARGS__ static void less_equal(const R& a, const R& b, M& to) {            \
    to = M(a <= b);                                                              \
  }                                                                              \
  template <class R, class M>                                                    \
  __VA_ARGS__ static void equal(const R& a, const R& b, M& to) {                 \
    to = M(a == b);                                                              \
  }                                                                              \
  template <class R, class M>                                                    \
  __VA_ARGS__ static void choose(const M& mask, const R& a, const R& b, R& to) { \
    to = mask ? a : b;                                                           \
  }

// 16 bytes, on any CPU.
template <int kBytes>
struct Isa {
  static constexpr bool kIsAvx = false;
  DLOP_GENERIC_()
};

#ifdef DLOP_AVX2

// The instruction `mnemonic` with an "s" or a "d" after it, by the lanes of `to`.
#define DLOP_FLOAT_ASM_(mnemonic, operands, ...)              \
  if constexpr (sizeof to[0] == 4) {                          \
    __asm__(mnemonic "s " operands : "=v"(to) : __VA_ARGS__); \
  } else {                                                    \
    __asm__(mnemonic "d " operands : "=v"(to) : __VA_ARGS__); \
  }

// `larger` and `smaller` give `b` if either is NaN. `H` is a vector of as many 16-bit lanes as `R` has
// floats.
#define DLOP_AVX_(rounding, ...)                                        \
  static constexpr bool kIsAvx = true;                                  \
  DLOP_GENERIC_(__VA_ARGS__)                                            \
  template <class R>                                                    \
  __VA_ARGS__ static void larger(const R& a, const R& b, R& to) {       \
    DLOP_FLOAT_ASM_("vmaxp", "%2, %1, %0", "v"(a), "v"(b))              \
  }                                                                     \
  template <class R>                                                    \
  __VA_ARGS__ static void smaller(const R& a, const R& b, R& to) {      \
    DLOP_FLOAT_ASM_("vminp", "%2, %1, %0", "v"(a), "v"(b))              \
  }                                                                     \
  template <class R>                                                    \
  __VA_ARGS__ static void sqrt(const R& a, R& to) {                     \
    DLOP_FLOAT_ASM_("vsqrtp", "%1, %0", "v"(a))                         \
  }                                                                     \
  template <Rounding kHow, class R>                                     \
  __VA_ARGS__ static void round(const R& a, R& to) {                    \
    DLOP_FLOAT_ASM_(rounding, "%2, %1, %0", "v"(a), "i"(8 + int(kHow))) \
  }                                                                     \
  template <class H, class R>                                           \
  __VA_ARGS__ static void widen(const H& a, R& to) {                    \
    __asm__("vpmovzxwd %1, %0" : "=v"(to) : "v"(a));                    \
  }                                                                     \
  template <class H, class R>                                           \
  __VA_ARGS__ static void from_f16(const H& a, R& to) {                 \
    __asm__("vcvtph2ps %1, %0" : "=v"(to) : "v"(a));                    \
  }                                                                     \
  template <class H, class R>                                           \
  __VA_ARGS__ static void to_f16(const R& a, H& to) {                   \
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(to) : "v"(a));                \
  }

#if __has_builtin(__builtin_elementwise_fma)
#define DLOP_FMA_(f32, f64, ...) to = __builtin_elementwise_fma(a, b, c);
#else
#define DLOP_FMA_(f32, f64, ...)            \
  if constexpr (sizeof to[0] == 4) {        \
    to = __builtin_ia32_##f32(__VA_ARGS__); \
  } else {                                  \
    to = __builtin_ia32_##f64(__VA_ARGS__); \
  }
#endif

#define DLOP_ON_ __attribute__((DLOP_TARGET_32_))
template <>
struct Isa<32> {
  DLOP_AVX_("vroundp", DLOP_ON_)
  template <class R>
  DLOP_ON_ static void fma(const R& a, const R& b, const R& c, R& to) {
    DLOP_FMA_(vfmaddps256, vfmaddpd256, a, b, c)
  }
  // Each lane is below 2^16.
  template <class H, class R>
  DLOP_ON_ static void narrow(const R& a, H& to) {
    __asm__("vextracti128 $1, %1, %0; vpackusdw %0, %x1, %0" : "=&x"(to) : "x"(a));
  }
};
#undef DLOP_ON_

#define DLOP_ON_ __attribute__((DLOP_TARGET_64_))
template <>
struct Isa<64> {
  DLOP_AVX_("vrndscalep", DLOP_ON_)
  template <class R>
  DLOP_ON_ static void fma(const R& a, const R& b, const R& c, R& to) {
    DLOP_FMA_(vfmaddps512_mask, vfmaddpd512_mask, a, b, c, -1, 4)
  }
  template <class H, class R>
  DLOP_ON_ static void narrow(const R& a, H& to) {
    __asm__("vpmovdw %1, %0" : "=v"(to) : "v"(a));
  }
  // For each lane, the item of a table of 16 floats that its low bits name.
  template <class R>
  DLOP_ON_ static void look_up(const R& table, const R& index, R& to) {
    __asm__("vpermps %2, %1, %0" : "=v"(to) : "v"(index), "v"(table));
  }
  // a * 2^n
  template <class R>
  DLOP_ON_ static void scale(const R& a, const R& n, R& to) {
    DLOP_FLOAT_ASM_("vscalefp", "%2, %1, %0", "v"(a), "v"(n))
  }
  // These touch only the first `bytes`, which are fewer than 64. The load gives zeros for the rest.
  template <class R>
  DLOP_ON_ static void load_part(const void* from, size_t bytes, R& to) {
    __asm__("vmovdqu8 (%1), %0%{%2%}%{z%}"
            : "=v"(to)
            : "r"(from), "Yk"((uint64_t{1} << bytes) - 1)
            : "memory");
  }
  template <class R>
  DLOP_ON_ static void store_part(const R& a, void* to, size_t bytes) {
    __asm__ volatile("vmovdqu8 %0, (%1)%{%2%}"
                     :
                     : "v"(a), "r"(to), "Yk"((uint64_t{1} << bytes) - 1)
                     : "memory");
  }
};
#undef DLOP_ON_

#undef DLOP_FMA_
#undef DLOP_AVX_
#undef DLOP_FLOAT_ASM_
#endif
#undef DLOP_GENERIC_

}  // namespace dlop::simd::detail

#endif  // DLOP_PLUGIN_SIMD_INSTRUCTIONS_HPP_
