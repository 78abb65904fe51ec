// The widths of x86-64's vectors, for which the plugins' vector layer compiles one piece of code.
#pragma once

#include <dlop/plugin/cpu.h>

#include <dlop/plugin/simd/vector.hpp>

namespace dlop::impl::cpu {

// Each value is the bytes in a vector.
enum class Isa { kSse2 = 16, kAvx2 = 32, kAvx512 = 64 };

inline Isa best_isa() { return static_cast<Isa>(detail::vector_bytes()); }

// Calls `code(bytes)`, with all that it calls inlined and compiled for an instruction set.
template <Isa kIsa, typename Code>
auto with_isa(const Code& code) {
  return detail::with_width(detail::Width<static_cast<int>(kIsa)>(), code);
}

template <typename Code>
auto with_isa(Isa isa, const Code& code) {
  return detail::with_width(static_cast<int>(isa), code);
}

// The compiler's own vector type, of any element.
template <typename T, int kBytes>
using Vector = simd::detail::Raw<T, kBytes>;

// Converts between float types, or from an integer, by way of `Lane`.
template <typename Lane, int kBytes, typename From, typename To>
void convert_lanes(const From* from, To* to, int64_t count) {
  using V = simd::Vector<Lane, kBytes>;
  int64_t at = 0;
  for (; at + V::kLanes <= count; at += V::kLanes) V::load(from + at).store(to + at);
  if (at < count) V::load(from + at, count - at).store(to + at, count - at);
}

}  // namespace dlop::impl::cpu
