// Loads a vector from elements of any dtype, at any address.
#pragma once

#include <cstring>

#include "backend/cpu/isa.h"
#include "backend/cpu/narrow_floats.h"

namespace dlop::impl::cpu {

template <typename Element, typename Lanes>
void load_lanes(const Element* from, Lanes& to) {
  using Word = std::remove_reference_t<decltype(to[0])>;
  if constexpr (std::is_same_v<Element, Word>) {
    std::memcpy(&to, from, sizeof to);
  } else if constexpr (std::is_same_v<Word, float> && sizeof(Element) == 2) {
    to = simd::Vector<float, sizeof to>::load(from).raw;
  } else {
    Word words[sizeof to / sizeof(Word)];
#pragma omp simd
    for (size_t i = 0; i < std::size(words); ++i) words[i] = convert<Word>(from[i]);
    std::memcpy(&to, words, sizeof to);
  }
}

template <typename Lanes>
void store_lanes(const Lanes from, void* to) {
  std::memcpy(to, &from, sizeof from);
}

}  // namespace dlop::impl::cpu
