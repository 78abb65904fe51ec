// Goto's method. Blocks of a and b are packed into panels that fit the caches, and a kernel keeps six
// rows of two vectors of c in registers.
#pragma once

#include <immintrin.h>

#include <concepts>
#include <limits>

#include "backend/cpu/onednn/blocked_gemm.h"
#include "backend/cpu/onednn/blocked_packing.h"

namespace dlop::impl::cpu::blocked {

inline constexpr int64_t kPanelRows = 6;
inline constexpr int64_t kWidestPanel = 32;
inline constexpr int64_t kBlockRows = 16 * kPanelRows;
inline constexpr int64_t kBlockColumns = 512;
inline constexpr int64_t kBlockWords = 256;  // along K

inline int64_t round_up(int64_t count, int64_t step) { return divide_up(count, step) * step; }

template <typename Lanes, std::floating_point Word>
void multiply_add(const Lanes& b, Word a, Lanes& sum) {
  sum += b * a;
}
inline void multiply_add(const Vector<uint32_t, 16>& b, uint32_t a, Vector<uint32_t, 16>& sum) {
  sum +=
      reinterpret_cast<Vector<uint32_t, 16>>(_mm_madd_epi16(reinterpret_cast<__m128i>(b), _mm_set1_epi32(a)));
}
[[gnu::target("avx2")]] inline void multiply_add(const Vector<uint32_t, 32>& b, uint32_t a,
                                                 Vector<uint32_t, 32>& sum) {
  sum += reinterpret_cast<Vector<uint32_t, 32>>(
      _mm256_madd_epi16(reinterpret_cast<__m256i>(b), _mm256_set1_epi32(a)));
}
[[gnu::target("avx512bw")]] inline void multiply_add(const Vector<uint32_t, 64>& b, uint32_t a,
                                                     Vector<uint32_t, 64>& sum) {
  sum += reinterpret_cast<Vector<uint32_t, 64>>(
      _mm512_madd_epi16(reinterpret_cast<__m512i>(b), _mm512_set1_epi32(a)));
}

// A part of c.
template <typename Word>
struct Target {
  Target part(int64_t row, int64_t column, int64_t most_rows, int64_t most_columns) const {
    return {data + row * stride + column, stride, std::min(most_rows, rows - row),
            std::min(most_columns, columns - column)};
  }

  Word* data;
  int64_t stride;
  int64_t rows;
  int64_t columns;
};

// What happens to sums as they are stored.
template <typename Word>
struct Ending {
  Ending from(int64_t column) const { return {accumulate, bias != nullptr ? bias + column : nullptr, relu}; }

  // Spoils `sums`.
  void store(Word* __restrict sums, Word* __restrict row, int64_t count) const {
    for (const Word* term : {accumulate ? static_cast<const Word*>(row) : nullptr, bias}) {
      if (term == nullptr) continue;
#pragma omp simd
      for (int64_t j = 0; j < count; ++j) sums[j] += term[j];
    }
    const Word floor =
        relu ? 0 : -std::numeric_limits<Word>::infinity();  // 0 for integers, which are unsigned
#pragma omp simd
    for (int64_t j = 0; j < count; ++j) row[j] = sums[j] < floor ? floor : sums[j];
  }

  // The same for rows of two whole vectors, which stay in their registers.
  template <typename Lanes, size_t kRows>
  void store_whole(Lanes (&sums)[kRows][2], const Target<Word> c) const {
    constexpr int64_t kLanes = sizeof(Lanes) / sizeof(Word);
    const auto each = [&](auto step) {
#pragma GCC unroll 12
      for (int64_t i = 0; i < 2 * int64_t{kRows}; ++i) {
        if (i / 2 < c.rows) step(sums[i / 2][i % 2], c.data + i / 2 * c.stride, i % 2 * kLanes);
      }
    };
    const auto add = [](Lanes& sum, const Word* from) {
      Lanes term;
      std::memcpy(&term, from, sizeof term);
      sum += term;
    };
    if (accumulate) each([&](Lanes& sum, Word* row, int64_t j) { add(sum, row + j); });
    if (bias != nullptr) each([&](Lanes& sum, Word*, int64_t j) { add(sum, bias + j); });
    if (relu) each([](Lanes& sum, Word*, int64_t) { sum = sum < 0 ? Lanes{} : sum; });
    each([](const Lanes sum, Word* row, int64_t j) { std::memcpy(row + j, &sum, sizeof sum); });
  }

  bool accumulate;
  const Word* bias;
  bool relu;
};

template <int kBytes, int64_t kRows = kPanelRows, typename Word>
void multiply_panels(const Word* a, const Word* b, int64_t words, const Target<Word> c,
                     const Ending<Word> ending) {
  if constexpr (kRows > 2) {
    if (c.rows <= kRows - 2) return multiply_panels<kBytes, kRows - 2>(a, b, words, c, ending);
  }
  using Lanes = Vector<Word, kBytes>;
  constexpr int64_t kLanes = kBytes / sizeof(Word);
  Lanes sums[kRows][2] = {};
  for (int64_t i = 0; i < c.rows; ++i) {
    __builtin_prefetch(c.data + i * c.stride, 1);
    __builtin_prefetch(c.data + i * c.stride + c.columns - 1, 1);
  }
#pragma GCC unroll 4
  for (int64_t k = 0; k < words; ++k, a += kPanelRows, b += 2 * kLanes) {
    const Lanes left = *reinterpret_cast<const Lanes*>(b);
    const Lanes right = *reinterpret_cast<const Lanes*>(b + kLanes);
#pragma GCC unroll 6
    for (int64_t i = 0; i < kRows; ++i) {
      multiply_add(left, a[i], sums[i][0]);
      multiply_add(right, a[i], sums[i][1]);
    }
  }
  if (c.columns == 2 * kLanes) return ending.store_whole(sums, c);
  Word result[kRows][2 * kLanes];
#pragma GCC unroll 12
  for (int64_t i = 0; i < 2 * kRows; ++i) {
    const Lanes sum = sums[i / 2][i % 2];
    std::memcpy(&result[i / 2][i % 2 * kLanes], &sum, kBytes);
  }
  for (int64_t i = 0; i < c.rows; ++i) ending.store(result[i], c.data + i * c.stride, c.columns);
}

template <typename A, typename B>
struct Task {
  using Word = WordOf<A>;

  template <int kBytes>
  void run_packed(const Blocking blocking, Word* packed_a, Word* packed_b) const {
    constexpr int64_t kPanelColumns = 2 * kBytes / sizeof(Word);
    const int64_t width = std::max(blocking.columns, kPanelColumns);
    for (int64_t k = 0; k < depth; k += kBlockWords * kPerWord<A>) {
      const int64_t span = std::min(depth - k, kBlockWords * kPerWord<A>);
      const int64_t words = divide_up(span, kPerWord<A>);
      const bool last = k + span == depth;
      const Ending<Word> now{ending.accumulate || k > 0, last ? ending.bias : nullptr, last && ending.relu};
      for (int64_t column = 0; column < c.columns; column += width) {
        pack<kPanelColumns>(b.from(column, k), std::min(width, c.columns - column), span, packed_b);
        // With one panel at a time, packing would otherwise wait for memory between any two.
        const int64_t ahead =
            blocking.columns == 0 ? std::clamp<int64_t>(c.columns - column - width, 0, width) : 0;
        Lookahead next(b.from(ahead > 0 ? column + width : 0, k), ahead, span, divide_up(c.rows, kPanelRows));
        for (int64_t row = 0; row < c.rows; row += blocking.rows) {
          const Target<Word> block = c.part(row, column, blocking.rows, width);
          if (column == 0 || c.rows > blocking.rows)
            pack<kPanelRows>(a.from(row, k), block.rows, span, packed_a);
          for (int64_t j = 0; j < block.columns; j += kPanelColumns) {
            for (int64_t i = 0; i < block.rows; i += kPanelRows) {
              next.fetch_part();
              multiply_panels<kBytes>(packed_a + i * words, packed_b + j * words, words,
                                      block.part(i, j, kPanelRows, kPanelColumns), now.from(column + j));
            }
          }
        }
      }
    }
  }

  // With one row, packing b would cost more than the product.
  template <int kBytes>
  void run_one_row() const {
    constexpr int64_t kAtOnce = 4;
    std::array<Word, kBlockColumns> sums{};
    int64_t done = 0;
    if (b.step == 1 && a.step == 1) {
      for (; done + kAtOnce <= c.columns; done += kAtOnce) dot_columns<kBytes, kAtOnce>(done, &sums[done]);
      for (; done < c.columns; ++done) dot_columns<kBytes, 1>(done, &sums[done]);
    } else {
      for (; done + kAtOnce <= depth; done += kAtOnce) add_rows<kAtOnce>(done, sums.data());
      for (; done < depth; ++done) add_rows<1>(done, sums.data());
    }
    ending.store(sums.data(), c.data, c.columns);
  }

  template <int kBytes, int64_t kCount>
  void dot_columns(int64_t first, Word* sums) const {
    const B* columns = b.from(first, 0).data;
    int64_t k = 0;
    if constexpr (std::is_floating_point_v<Word>) {
      using Lanes = Vector<Word, kBytes>;
      constexpr int64_t kLanes = kBytes / sizeof(Word);
      const auto load = [](const Word* from, Lanes& to) { std::memcpy(&to, from, kBytes); };
      Lanes lanes[kCount] = {};
      for (Lanes left, right; k + kLanes <= depth; k += kLanes) {
        load(a.data + k, left);
#pragma GCC unroll 4
        for (int64_t j = 0; j < kCount; ++j) {
          load(columns + j * b.apart + k, right);
          lanes[j] += left * right;
        }
      }
      for (int64_t i = 0; i < kLanes * kCount; ++i) sums[i % kCount] += lanes[i % kCount][i / kCount];
    }
    for (int64_t j = 0; j < kCount; ++j) {
      Word sum = sums[j];
      for (int64_t i = k; i < depth; ++i) sum += a.data[i] * columns[j * b.apart + i];
      sums[j] = sum;
    }
  }

  template <int64_t kCount>
  void add_rows(int64_t first, Word* __restrict sums) const {
    std::array<A, kCount> scales;
    for (int64_t k = 0; k < kCount; ++k) scales[k] = a.data[(first + k) * a.step];
    const Lines<B> rows = b.from(0, first);
    for (int64_t j = 0, count = c.columns; j < count; ++j) {
      Word sum = sums[j];
      for (int64_t k = 0; k < kCount; ++k) sum += scales[k] * rows.data[j * rows.apart + k * rows.step];
      sums[j] = sum;
    }
  }

  Lines<A> a;
  Lines<B> b;
  Target<Word> c;
  int64_t depth;
  Ending<Word> ending;
};

}  // namespace dlop::impl::cpu::blocked
