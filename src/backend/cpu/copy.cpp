#include <cstring>
#include <utility>

#include "backend/cpu/loop_nest.h"
#include "backend/cpu/operations.h"
#include "backend/cpu/transpose.h"

namespace dlop::impl::cpu {
namespace {

// Elements are moved as Words, with memcpy, since they may lie at any address.
template <typename Word>
constexpr int64_t kBytes = sizeof(Word);

template <typename Word>
void copy_run(const char* from, char* to, const Loop run) {
  constexpr int64_t kSize = kBytes<Word>;
  if (run.to == 1 && run.from == 1) {
    std::memcpy(to, from, run.size * kSize);
  } else if (run.to == 1 && run.from == 0) {
    Word value;
    std::memcpy(&value, from, kSize);
    for (int64_t i = 0; i < run.size; ++i) std::memcpy(to + i * kSize, &value, kSize);
  } else {
    for (int64_t i = 0; i < run.size; ++i) {
      std::memcpy(to + i * run.to * kSize, from + i * run.from * kSize, kSize);
    }
  }
}

// `across` is the loop that reads nearby elements, and `along` the one that writes them.
template <typename Word>
void copy_tile(const char* from, char* to, const Loop across, const Loop along) {
  constexpr int64_t kSize = kBytes<Word>;
  int64_t row = 0;
  if constexpr (kSize < 16) {
    constexpr int64_t kSide = 16 / kSize;
    const int64_t whole = along.size / kSide * kSide;
    for (; across.from == 1 && along.to == 1 && row + kSide <= across.size; row += kSide) {
      for (int64_t i = 0; i < whole; i += kSide) {
        transpose_square<Word>(from + (row + i * along.from) * kSize, along.from * kSize,
                               to + (row * across.to + i) * kSize, across.to * kSize,
                               std::make_index_sequence<kSide>{});
      }
      for (int64_t i = whole; i < along.size; ++i) {
        copy_run<Word>(from + (row + i * along.from) * kSize, to + (row * across.to + i) * kSize,
                       {kSide, 1, across.to});
      }
    }
  }
  for (; row < across.size; ++row) {
    copy_run<Word>(from + row * across.from * kSize, to + row * across.to * kSize, along);
  }
}

// Goes tile by tile, so that each cache line of both tensors is fetched once.
template <typename Word>
void copy_transposed(Launch& launch, const char* from, char* to, LoopNest outer, int across_index) {
  constexpr int64_t kSize = kBytes<Word>;
  constexpr int64_t kTile = kSize <= 4 ? 64 : 32;
  const Loop along = outer.remove(outer.depth() - 1);
  const Loop across = outer.remove(across_index);
  const int64_t tile_rows = divide_up(across.size, kTile);
  const int64_t tile_columns = divide_up(along.size, kTile);
  const int64_t tile_bytes = std::min(across.size, kTile) * std::min(along.size, kTile) * kSize;
  const auto copy_tiles = [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t column = tile % tile_columns * kTile;
      const int64_t row = tile / tile_columns % tile_rows * kTile;
      const auto at = outer.offsets(tile / tile_columns / tile_rows);
      copy_tile<Word>(from + (at.from + row * across.from + column * along.from) * kSize,
                      to + (at.to + row * across.to + column * along.to) * kSize,
                      {std::min(kTile, across.size - row), across.from, across.to},
                      {std::min(kTile, along.size - column), along.from, along.to});
    }
  };
  launch.parallel_for(outer.count() * tile_rows * tile_columns, kGrainBytes / tile_bytes, copy_tiles);
}

// The outer loop that reads nearer elements than the inner loop does, or -1 if tiles would not pay.
int find_transposed_loop(const LoopNest& nest) {
  int found = -1;
  int64_t nearest = std::abs(nest.inner().from);
  for (int i = 0; i < nest.depth() - 1; ++i) {
    if (nest[i].from != 0 && std::abs(nest[i].from) < nearest) {
      found = i;
      nearest = std::abs(nest[i].from);
    }
  }
  return found >= 0 && nest[found].size * nest.inner().size >= 64 ? found : -1;
}

template <typename Word>
void copy_nest(Launch& launch, const char* from, char* to, const LoopNest& nest) {
  if (const int across = find_transposed_loop(nest); across >= 0) {
    return copy_transposed<Word>(launch, from, to, nest, across);
  }
  constexpr int64_t kSize = kBytes<Word>;
  const Loop inner = nest.inner();
  launch.parallel_for(nest.count(), kGrainBytes / kSize, [&](int64_t begin, int64_t end) {
    nest.for_each_run(begin, end, [=](LoopNest::Offsets at, int64_t length) {
      copy_run<Word>(from + at.from * kSize, to + at.to * kSize, {length, inner.from, inner.to});
    });
  });
}

}  // namespace

void copy(Launch& launch, const DLTensor& from, const DLTensor& to) {
  LoopNest nest;
  for (int i = 0; i < to.ndim; ++i) nest.add({to.shape[i], from.strides[i], to.strides[i]});
  nest.simplify(&Loop::to);
  const auto* source = static_cast<const char*>(from.data);
  auto* target = static_cast<char*>(to.data);
  switch (element_bytes(to.dtype)) {
    case 1:
      return copy_nest<uint8_t>(launch, source, target, nest);
    case 2:
      return copy_nest<uint16_t>(launch, source, target, nest);
    case 4:
      return copy_nest<uint32_t>(launch, source, target, nest);
    case 8:
      return copy_nest<uint64_t>(launch, source, target, nest);
    default:
      return copy_nest<std::array<uint64_t, 2>>(launch, source, target, nest);
  }
}

}  // namespace dlop::impl::cpu
