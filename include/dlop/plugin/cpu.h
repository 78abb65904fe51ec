/* Chooses the CPU's instruction set at run time, so that one binary is fast where it can be and runs
 * everywhere. Define DLOP_PORTABLE to build, and so to test, only the portable paths, or DLOP_NO_AVX512 to
 * leave out the widest. */
#ifndef DLOP_PLUGIN_CPU_H_
#define DLOP_PLUGIN_CPU_H_

#if defined(__x86_64__) && !defined(__CUDA_ARCH__) && !defined(DLOP_PORTABLE)
/* Defined only where there can be AVX2. It marks a function that may use AVX2 and FMA, in itself and in all
 * that it calls. Call one only if dlop_cpu_has_avx2(). */
#define DLOP_AVX2 __attribute__((target("avx2,fma"), flatten))

/* Every CPU with AVX2 and FMA has F16C too. */
#define DLOP_TARGET_32_ target("avx2,fma,f16c")
#define DLOP_TARGET_64_ target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")

static inline int dlop_cpu_has_avx2(void) {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif

#ifdef __cplusplus
namespace dlop {
namespace detail {

// The size of a vector, as a type.
template <int kBytes>
struct Width {
  static constexpr int value = kBytes;
  constexpr int operator()() const { return kBytes; }
};

// The size of this CPU's widest vectors.
inline int vector_bytes() {
#ifdef DLOP_AVX2
#ifndef DLOP_NO_AVX512
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    return 64;
#endif
  if (dlop_cpu_has_avx2()) return 32;
#endif
  return 16;
}

// Each calls `code(width)`, with all that it calls inlined and compiled for vectors of that width.
template <class Code>
__attribute__((flatten, noinline)) auto with_width(Width<16> width, const Code& code) {
  return code(width);
}
#ifdef DLOP_AVX2
template <class Code>
__attribute__((flatten, DLOP_TARGET_32_)) auto with_width(Width<32> width, const Code& code) {
  return code(width);
}
template <class Code>
__attribute__((flatten, DLOP_TARGET_64_)) auto with_width(Width<64> width, const Code& code) {
  return code(width);
}
#endif

template <class Code>
auto with_width([[maybe_unused]] int bytes, const Code& code) {
#ifdef DLOP_AVX2
#ifndef DLOP_NO_AVX512
  if (bytes == 64) return with_width(Width<64>(), code);
#endif
  if (bytes == 32) return with_width(Width<32>(), code);
#endif
  return with_width(Width<16>(), code);
}

}  // namespace detail

// Runs `body()`, compiled for the widest vectors that this CPU has. Floats may round differently from one
// kind of CPU to another.
template <class Body>
void vectorized(const Body& body) {
  detail::with_width(detail::vector_bytes(), [&](auto /*width*/) { body(); });
}

}  // namespace dlop
#endif

#endif /* DLOP_PLUGIN_CPU_H_ */
