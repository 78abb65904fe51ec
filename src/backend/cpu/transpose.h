#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "backend/cpu/isa.h"

namespace dlop::impl::cpu {

// Transposes a square that is held as one vector for each row. Each step is one instruction on x86, where a
// shuffle is cheap only if it stays within 16 bytes or moves them whole.
template <typename Row, size_t... kLane>
void transpose_vectors(Row (&rows)[sizeof...(kLane)], std::index_sequence<kLane...> /*lanes*/) {
  constexpr size_t kSide = sizeof...(kLane);
  constexpr size_t kSmall = 16 * kSide / sizeof(Row);
  // Interleaving the halves of a square log2(side) times transposes it. This does so to each square of 16
  // bytes a side.
#pragma GCC unroll 4
  for (size_t round = 1; round < kSmall; round *= 2) {
    const Row before[] = {rows[kLane]...};
#pragma GCC unroll 16
    for (size_t i = 0; i < kSide; i += 2) {
      const Row& first = before[i - i % kSmall + i % kSmall / 2];
      const Row& second = (&first)[kSmall / 2];
      rows[i] = __builtin_shufflevector(first, second,
                                        (kLane - kLane % kSmall + kLane % kSmall / 2 + kLane % 2 * kSide)...);
      rows[i + 1] = __builtin_shufflevector(
          first, second, (kLane - kLane % kSmall + (kSmall + kLane % kSmall) / 2 + kLane % 2 * kSide)...);
    }
  }
  // Parting the even from the odd transposes too. This does so to the grid of those squares.
#pragma GCC unroll 2
  for (size_t round = kSmall; round < kSide; round *= 2) {
    const Row before[] = {rows[kLane]...};
#pragma GCC unroll 8
    for (size_t i = 0; i < kSide / 2; ++i) {
      const Row& first = before[2 * i - i % kSmall];
      const Row& second = (&first)[kSmall];
      rows[i] = __builtin_shufflevector(first, second, (2 * kLane - kLane % kSmall)...);
      rows[i + kSide / 2] =
          __builtin_shufflevector(first, second, ((2 * kLane - kLane % kSmall + kSmall) % (2 * kSide))...);
    }
  }
}

// Transposes a square whose rows are 16 bytes, with strides in bytes.
template <typename Word, size_t... kLane>
void transpose_square(const char* from, int64_t from_row, char* to, int64_t to_row,
                      std::index_sequence<kLane...> lanes) {
  using Row = Vector<Word, 16>;
  Row rows[sizeof...(kLane)];
  (std::memcpy(&rows[kLane], from + static_cast<int64_t>(kLane) * from_row, sizeof(Row)), ...);
  transpose_vectors(rows, lanes);
  (std::memcpy(to + static_cast<int64_t>(kLane) * to_row, &rows[kLane], sizeof(Row)), ...);
}

}  // namespace dlop::impl::cpu
