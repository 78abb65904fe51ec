#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "backend/cpu/isa.h"

namespace dlop::impl::cpu {

// Transposes a square whose rows are 16 bytes, with strides in bytes.
// Interleaving its halves log2(side) times does that.
template <typename Word, size_t... kLane>
void transpose_square(const char* from, int64_t from_row, char* to, int64_t to_row,
                      std::index_sequence<kLane...> /*lanes*/) {
  constexpr size_t kSide = sizeof...(kLane);
  using Row = Vector<Word, 16>;
  Row rows[kSide];
  (std::memcpy(&rows[kLane], from + static_cast<int64_t>(kLane) * from_row, sizeof(Row)), ...);
#pragma GCC unroll 4
  for (size_t round = 1; round < kSide; round *= 2) {
    const Row before[] = {rows[kLane]...};
#pragma GCC unroll 8
    for (size_t i = 0; i < kSide / 2; ++i) {
      const Row first = before[i];
      const Row second = before[i + kSide / 2];
      rows[2 * i] = __builtin_shufflevector(first, second, (kLane / 2 + kLane % 2 * kSide)...);
      rows[2 * i + 1] = __builtin_shufflevector(first, second, ((kSide + kLane) / 2 + kLane % 2 * kSide)...);
    }
  }
  (std::memcpy(to + static_cast<int64_t>(kLane) * to_row, &rows[kLane], sizeof(Row)), ...);
}

}  // namespace dlop::impl::cpu
