// An exact int8 matrix product on packed weights. It knows nothing of dlop's calls, so it can be linked in
// too.
#pragma once

#include <dlop/plugin/cpu.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef DLOP_AVX2
#include <immintrin.h>
#endif

namespace intgemm {

template <class T>
struct Matrix {
  T* data;
  int64_t rows, columns, row_stride, column_stride;
  T& operator()(int64_t row, int64_t column) const { return data[row * row_stride + column * column_stride]; }
};

// Packed weights are panels of 32 columns, padded with zeros. In a panel, rows are interleaved in pairs.
constexpr int64_t kPanel = 32;
inline int64_t even(int64_t k) { return k + k % 2; }
inline int64_t panels(int64_t n) { return (n + kPanel - 1) / kPanel; }
inline int64_t packed_size(int64_t k, int64_t n) { return panels(n) * kPanel * even(k); }

inline void pack(Matrix<const int8_t> w, int64_t first_panel, int64_t end_panel, int8_t* packed) {
  for (int64_t panel = first_panel; panel < end_panel; ++panel) {
    int8_t* to = packed + panel * kPanel * even(w.rows);
    const int64_t from = panel * kPanel, width = std::min(kPanel, w.columns - from);
    if (width < kPanel || w.rows % 2) std::fill_n(to, kPanel * even(w.rows), 0);
    for (int64_t k = 0; k < w.rows; k += 2, to += 2 * kPanel) {
      if (k + 1 == w.rows) {
        for (int64_t j = 0; j < width; ++j) to[2 * j] = w(k, from + j);
      } else {
        for (int64_t j = 0; j < width; ++j) {
          to[2 * j] = w(k, from + j);
          to[2 * j + 1] = w(k + 1, from + j);
        }
      }
    }
  }
}

// The left operand as 16-bit rows of an even length.
inline void widen(Matrix<const int8_t> a, int16_t* to) {
  for (int64_t row = 0; row < a.rows; ++row, to += even(a.columns)) {
    for (int64_t k = 0; k < a.columns; ++k) to[k] = a(row, k);  // NOLINT(bugprone-signed-char-misuse)
    if (a.columns % 2) to[a.columns] = 0;
  }
}

#ifdef DLOP_AVX2
// Both operands are widened to 16 bits, since the instruction that multiplies bytes saturates.
template <int Rows>
DLOP_AVX2 void tile_avx2(const int16_t* a, const int8_t* panel, int64_t depth, int32_t* sums) {
  __m256i totals[Rows][4];
  for (int i = 0; i < 4 * Rows; ++i) totals[i / 4][i % 4] = _mm256_setzero_si256();
  for (int64_t k = 0; k < depth; k += 2, panel += 2 * kPanel) {
    __builtin_prefetch(panel + 2048);  // at batch 1, the weights come from memory
    for (int j = 0; j < 4; ++j) {
      const __m256i w = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(panel) + j));
      for (int row = 0; row < Rows; ++row) {
        int32_t pair;
        std::memcpy(&pair, a + row * depth + k, sizeof pair);
        totals[row][j] = _mm256_add_epi32(totals[row][j], _mm256_madd_epi16(w, _mm256_set1_epi32(pair)));
      }
    }
  }
  for (int i = 0; i < 4 * Rows; ++i)
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(sums) + i, totals[i / 4][i % 4]);
}
#endif

template <int Rows>
void tile(const int16_t* a, const int8_t* panel, int64_t depth, int32_t* sums) {
#ifdef DLOP_AVX2
  if (dlop_cpu_has_avx2()) return tile_avx2<Rows>(a, panel, depth, sums);
#endif
  std::fill_n(sums, Rows * kPanel, 0);
  for (int64_t k = 0; k < depth; k += 2, panel += 2 * kPanel) {
    for (int row = 0; row < Rows; ++row) {
      const int32_t a0 = a[row * depth + k], a1 = a[row * depth + k + 1];
      for (int j = 0; j < kPanel; ++j) sums[row * kPanel + j] += a0 * panel[2 * j] + a1 * panel[2 * j + 1];
    }
  }
}

// The columns of y = a @ w that lie in these panels, from what `widen` and `pack` made.
inline void multiply(const int16_t* a, const int8_t* packed, int64_t k, int64_t first_panel,
                     int64_t end_panel, Matrix<int32_t> y) {
  const int64_t depth = even(k);
  for (int64_t panel = first_panel; panel < end_panel; ++panel) {
    const int64_t from = panel * kPanel, width = std::min(kPanel, y.columns - from);
    for (int64_t row = 0; row < y.rows; row += 2) {
      const int64_t height = std::min<int64_t>(2, y.rows - row);
      int32_t sums[2 * kPanel];
      (height == 2 ? tile<2> : tile<1>)(a + row * depth, packed + from * depth, depth, sums);
      for (int64_t i = 0; i < height; ++i) {
        for (int64_t j = 0; j < width; ++j) y(row + i, from + j) = sums[i * kPanel + j];
      }
    }
  }
}

}  // namespace intgemm
