// Loads a vector from elements of any dtype, at any address. GCC turns these conversions into one or two
// instructions only if it is told which.
#pragma once

#include <immintrin.h>

#include <cstring>

#include "backend/cpu/isa.h"
#include "backend/cpu/narrow_floats.h"

namespace dlop::impl::cpu {

template <typename Element, typename Lanes>
void load_lanes(const Element* from, Lanes& to) {
  using Word = std::remove_reference_t<decltype(to[0])>;
  if constexpr (std::is_same_v<Element, Word>) {
    std::memcpy(&to, from, sizeof to);
  } else {
    Word words[sizeof to / sizeof(Word)];
#pragma omp simd
    for (size_t i = 0; i < std::size(words); ++i) words[i] = convert<Word>(from[i]);
    std::memcpy(&to, words, sizeof to);
  }
}

[[gnu::target("avx2")]] inline void load_lanes(const Bf16* from, Vector<float, 32>& to) {
  const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  to = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(narrow), 16));
}
[[gnu::target("avx2,f16c")]] inline void load_lanes(const F16* from, Vector<float, 32>& to) {
  to = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

// With a full mask these are the plain instructions, whose own spellings draw a false warning from GCC 12.
inline constexpr __mmask16 kAllLanes = 0xffff;

[[gnu::target("avx512f")]] inline void load_lanes(const Bf16* from, Vector<float, 64>& to) {
  const __m256i narrow = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  const __m512i wide = _mm512_maskz_cvtepu16_epi32(kAllLanes, narrow);
  to = _mm512_castsi512_ps(_mm512_maskz_slli_epi32(kAllLanes, wide, 16));
}
[[gnu::target("avx512f")]] inline void load_lanes(const F16* from, Vector<float, 64>& to) {
  to = _mm512_maskz_cvtph_ps(kAllLanes, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

template <typename Lanes>
void store_lanes(const Lanes from, void* to) {
  std::memcpy(to, &from, sizeof from);
}

}  // namespace dlop::impl::cpu
