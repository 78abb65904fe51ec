// Compiles one piece of code for each width of x86-64 vector, and chooses among them at run time.
#pragma once

#include <type_traits>

namespace dlop::impl::cpu {

// Each value is the bytes in a vector.
enum class Isa { kSse2 = 16, kAvx2 = 32, kAvx512 = 64 };

inline Isa best_isa() {
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return Isa::kAvx512;
  }
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? Isa::kAvx2 : Isa::kSse2;
}

template <int kBytes>
using VectorBytes = std::integral_constant<int, kBytes>;

template <typename Code>
[[gnu::flatten, gnu::noinline]] auto with_sse2(const Code& code) {
  return code(VectorBytes<16>{});
}
template <typename Code>
[[gnu::flatten, gnu::target("avx2,fma,f16c")]] auto with_avx2(const Code& code) {
  return code(VectorBytes<32>{});
}
template <typename Code>
[[gnu::flatten, gnu::target("avx512bw,avx512dq,avx512vl,fma,f16c")]] auto with_avx512(const Code& code) {
  return code(VectorBytes<64>{});
}

// Calls `code(VectorBytes<n>)`, with all that it calls inlined and compiled for an instruction set.
template <Isa kIsa, typename Code>
auto with_isa(const Code& code) {
  if constexpr (kIsa == Isa::kAvx512) {
    return with_avx512(code);
  } else if constexpr (kIsa == Isa::kAvx2) {
    return with_avx2(code);
  } else {
    return with_sse2(code);
  }
}

template <typename Code>
auto with_isa(Isa isa, const Code& code) {
  if (isa == Isa::kAvx512) return with_avx512(code);
  return isa == Isa::kAvx2 ? with_avx2(code) : with_sse2(code);
}

template <typename T, int kBytes>
struct VectorOf {
  using Type [[gnu::vector_size(kBytes)]] = T;
};
template <typename T, int kBytes>
using Vector = typename VectorOf<T, kBytes>::Type;

}  // namespace dlop::impl::cpu
