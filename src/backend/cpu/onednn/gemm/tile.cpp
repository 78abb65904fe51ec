#include "backend/cpu/onednn/gemm/tile.h"

#include <immintrin.h>

#include <concepts>
#include <dlop/plugin/activations.hpp>

#include "backend/cpu/onednn/lanes.h"

namespace dlop::impl::cpu {
namespace {

using Relu = detail::activation::Formula<DLOP_ACTIVATION_RELU>;

template <typename Lanes, std::floating_point Word>
void multiply_add(const Lanes& b, Word a, Lanes& sum) {
  sum += b * a;
}
void multiply_add(const Vector<uint32_t, 16>& b, uint32_t a, Vector<uint32_t, 16>& sum) {
  sum +=
      reinterpret_cast<Vector<uint32_t, 16>>(_mm_madd_epi16(reinterpret_cast<__m128i>(b), _mm_set1_epi32(a)));
}
[[gnu::target("avx2")]] void multiply_add(const Vector<uint32_t, 32>& b, uint32_t a,
                                          Vector<uint32_t, 32>& sum) {
  sum += reinterpret_cast<Vector<uint32_t, 32>>(
      _mm256_madd_epi16(reinterpret_cast<__m256i>(b), _mm256_set1_epi32(a)));
}
[[gnu::target("avx512bw")]] void multiply_add(const Vector<uint32_t, 64>& b, uint32_t a,
                                              Vector<uint32_t, 64>& sum) {
  sum += reinterpret_cast<Vector<uint32_t, 64>>(
      _mm512_madd_epi16(reinterpret_cast<__m512i>(b), _mm512_set1_epi32(a)));
}

// Stores a tile of whole vectors, which stay in their registers.
template <typename Word, typename Lanes, size_t kRows, size_t kVectors>
void store_whole(Lanes (&sums)[kRows][kVectors], const TileJob& job) {
  constexpr int64_t kLanes = sizeof(Lanes) / sizeof(Word);
  const auto each = [&sums](auto* first, int64_t stride, auto step) {
#pragma GCC unroll 24
    for (int64_t i = 0; i < int64_t{kRows * kVectors}; ++i)
      step(sums[i / kVectors][i % kVectors], first + i / int64_t{kVectors} * stride + i % kVectors * kLanes);
  };
  const auto add = [](Lanes& sum, const Word* from) {
    Lanes term;
    load_lanes(from, term);
    sum += term;
  };
  auto* c = static_cast<Word*>(job.c);
  if (job.addend != nullptr) each(static_cast<const Word*>(job.addend), job.c_stride, add);
  if (job.bias != nullptr) each(static_cast<const Word*>(job.bias), 0, add);
  if constexpr (std::floating_point<Word>) {
    // Relu::value, in place: a function for any instruction set may not take a wide vector by value.
    if (job.relu) each(c, 0, [](Lanes& sum, Word*) { sum = sum < 0 ? Lanes{} : sum; });
  }
  each(c, job.c_stride, [](const Lanes& sum, Word* to) { store_lanes(sum, to); });
}

// Stores a tile at the edge of c, from rows that are `stride` apart. All the kernels share one copy.
template <typename Word, Isa kIsa>
[[gnu::noinline]] void store_part(Word* tile, int64_t stride, const TileJob& job) {
  with_isa<kIsa>([=](auto /*bytes*/) {
    for (int64_t i = 0; i < job.rows; ++i) {
      Word* __restrict sums = tile + i * stride;
      Word* row = static_cast<Word*>(job.c) + i * job.c_stride;
      const auto add = [&](const void* terms, int64_t first) {
        for (int64_t j = 0; terms != nullptr && j < job.columns; ++j)
          sums[j] += static_cast<const Word*>(terms)[first + j];
      };
      add(job.addend, i * job.c_stride);
      add(job.bias, 0);
      for (int64_t j = 0; j < job.columns; ++j) row[j] = job.relu ? Relu::value(sums[j]) : sums[j];
    }
  });
}

template <typename Word, Isa kIsa, int64_t kRows, int64_t kVectors>
void multiply_tile(TileJob& job) {
  using Lanes = Vector<Word, static_cast<int>(kIsa)>;
  constexpr int64_t kLanes = sizeof(Lanes) / sizeof(Word);
  const auto* a = static_cast<const Word*>(job.a);
  const auto* b = static_cast<const Lanes*>(job.b);
  Lanes sums[kRows][kVectors] = {};
  int64_t a_rows[kRows];
#pragma GCC unroll 6
  for (int64_t i = 0; i < kRows; ++i) {
    // A tile with a row too many repeats the one before.
    const int64_t row = i == kRows - 1 ? job.rows - 1 : i;
    a_rows[i] = row * job.a_row_stride;
    for (int64_t j = 0; j < kVectors * kLanes; j += 64 / sizeof(Word)) {
      __builtin_prefetch(static_cast<Word*>(job.c) + row * job.c_stride + j, 1);
      if (job.addend != nullptr)
        __builtin_prefetch(static_cast<const Word*>(job.addend) + row * job.c_stride + j);
    }
  }
  const int64_t a_step = job.a_step;
  for (int64_t left = job.words; left > 0;) {
    int64_t steps = left;
    if (!job.lookahead.is_done()) {
      job.lookahead.fetch_line();
      job.lookahead.fetch_line();
      steps = std::min<int64_t>(left, 8);
    }
    left -= steps;
    // Unrolling this loop makes GCC move the sums between registers.
#pragma GCC unroll 1
    for (const Lanes* end = b + steps * tile_vectors(kIsa); b != end; a += a_step, b += tile_vectors(kIsa)) {
#pragma GCC unroll 24
      for (int64_t i = 0; i < kRows * kVectors; ++i)
        multiply_add(b[i % kVectors], a[a_rows[i / kVectors]], sums[i / kVectors][i % kVectors]);
    }
  }

  if (job.rows == kRows && job.columns == kVectors * kLanes) return store_whole<Word>(sums, job);
  Word spilled[kRows * kVectors * kLanes];
#pragma GCC unroll 24
  for (int64_t i = 0; i < kRows * kVectors; ++i)
    store_lanes(sums[i / kVectors][i % kVectors], &spilled[i * kLanes]);
  store_part<Word, kIsa>(spilled, kVectors * kLanes, job);
}

// Entry i has i / vectors + 1 pairs of rows, of i % vectors + 1 vectors.
template <typename Word, Isa kIsa, size_t... kIndex>
TileKernel find_kernel(int64_t rows, int64_t columns, std::index_sequence<kIndex...> /*all*/) {
  constexpr int64_t kMost = tile_vectors(kIsa);
  static constexpr std::array<TileKernel, sizeof...(kIndex)> kKernels{[](TileJob& job) {
    with_isa<kIsa>([&](auto /*bytes*/) {
      multiply_tile<Word, kIsa, 2 * (kIndex / kMost + 1), kIndex % kMost + 1>(job);
    });
  }...};
  return kKernels[(rows - 1) / 2 * kMost + (columns - 1) * sizeof(Word) / static_cast<int>(kIsa)];
}

template <Isa kIsa>
TileKernel find_kernel(DLDataType sums, int64_t rows, int64_t columns) {
  constexpr std::make_index_sequence<kTileRows / 2 * tile_vectors(kIsa)> kAll;
  if (sums == kF32) return find_kernel<float, kIsa>(rows, columns, kAll);
  return sums == kF64 ? find_kernel<double, kIsa>(rows, columns, kAll)
                      : find_kernel<uint32_t, kIsa>(rows, columns, kAll);
}

}  // namespace

TileKernel tile_kernel(Isa isa, DLDataType sums, int64_t rows, int64_t columns) {
  return (isa == Isa::kAvx512 ? find_kernel<Isa::kAvx512>
          : isa == Isa::kAvx2 ? find_kernel<Isa::kAvx2>
                              : find_kernel<Isa::kSse2>)(sums, rows, columns);
}

}  // namespace dlop::impl::cpu
