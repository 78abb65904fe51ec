// Goto's method. Blocks of a and b are packed into panels that fit the caches, and a kernel keeps six
// rows of two vectors of c in registers.
#include "backend/cpu/onednn/blocked_gemm.h"

#include <immintrin.h>

#include <cstring>

#include "backend/cpu/loop_nest.h"
#include "backend/cpu/onednn/plans.h"

namespace dlop::impl::cpu {
namespace {

constexpr int64_t kPanelRows = 6;
constexpr int64_t kWidestPanel = 32;
constexpr int64_t kBlockRows = 16 * kPanelRows;
constexpr int64_t kBlockColumns = 512;
constexpr int64_t kBlockWords = 256;    // along K
constexpr int64_t kTaskWork = 1 << 17;  // the least multiplications that are worth a thread's start

int64_t round_up(int64_t count, int64_t step) { return divide_up(count, step) * step; }

// A packed word is a double, or two neighbours along K as 16-bit integers. Sums have the same type.
template <typename Element>
using WordOf = std::conditional_t<std::is_same_v<Element, double>, double, uint32_t>;
template <typename Element>
constexpr int64_t kPerWord = std::is_same_v<Element, double> ? 1 : 2;

template <typename Lanes>
void multiply_add(const Lanes& b, double a, Lanes& sum) {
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

// Rows of a, or columns of b.
template <typename Element>
struct Lines {
  Lines from(int64_t line, int64_t k) const { return {data + line * apart + k * step, apart, step}; }

  WordOf<Element> word(int64_t line, int64_t k, bool whole) const {
    const Element* first = data + line * apart + k * step;
    if constexpr (std::is_same_v<Element, double>) {
      return *first;
    } else {
      return static_cast<uint16_t>(*first) | (whole ? static_cast<uint32_t>(first[step]) << 16 : 0);
    }
  }

  const Element* data;
  int64_t apart;
  int64_t step;  // along K
};

// Writes panels of kWidth lines, each word by word, with zeros past the last line.
template <int64_t kWidth, typename Element>
void pack(const Lines<Element> lines, int64_t count, int64_t depth, WordOf<Element>* __restrict packed) {
  for (int64_t first = 0; first < count; first += kWidth) {
    const Lines<Element> panel = lines.from(first, 0);
    int64_t k = 0;
    const auto pack_whole = [&](const Lines<Element> known) {
      for (; k + kPerWord<Element> <= depth; k += kPerWord<Element>, packed += kWidth) {
#pragma omp simd
        for (int64_t i = 0; i < kWidth; ++i) packed[i] = known.word(i, k, true);
      }
    };
    if (first + kWidth <= count) {
      panel.apart == 1 ? pack_whole({panel.data, 1, panel.step}) : pack_whole({panel.data, panel.apart, 1});
    }
    for (; k < depth; k += kPerWord<Element>, packed += kWidth) {
      for (int64_t i = 0; i < kWidth; ++i)
        packed[i] = first + i < count ? panel.word(i, k, k + 1 < depth) : 0;
    }
  }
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

template <int kBytes, typename Word>
void multiply_panels(const Word* a, const Word* b, int64_t words, const Target<Word> c, bool accumulate) {
  using Lanes = Vector<Word, kBytes>;
  constexpr int64_t kLanes = kBytes / sizeof(Word);
  Lanes sums[kPanelRows][2] = {};
  for (int64_t i = 0; i < c.rows; ++i) __builtin_prefetch(c.data + i * c.stride + kLanes, 1);
#pragma GCC unroll 2
  for (int64_t k = 0; k < words; ++k, a += kPanelRows, b += 2 * kLanes) {
    const Lanes left = *reinterpret_cast<const Lanes*>(b);
    const Lanes right = *reinterpret_cast<const Lanes*>(b + kLanes);
#pragma GCC unroll 6
    for (int64_t i = 0; i < kPanelRows; ++i) {
      multiply_add(left, a[i], sums[i][0]);
      multiply_add(right, a[i], sums[i][1]);
    }
  }
  Word result[kPanelRows][2 * kLanes];
#pragma GCC unroll 12
  for (int64_t i = 0; i < 2 * kPanelRows; ++i) {
    const Lanes sum = sums[i / 2][i % 2];
    std::memcpy(&result[i / 2][i % 2 * kLanes], &sum, kBytes);
  }
  const auto store = [&](int64_t columns) {
    for (int64_t i = 0; i < c.rows; ++i) {
      Word* row = c.data + i * c.stride;
#pragma omp simd
      for (int64_t j = 0; j < columns; ++j) row[j] = accumulate ? row[j] + result[i][j] : result[i][j];
    }
  };
  c.columns == 2 * kLanes ? store(2 * kLanes) : store(c.columns);
}

template <typename A, typename B>
struct Task {
  using Word = WordOf<A>;

  template <int kBytes>
  void run_packed(Word* packed_a, Word* packed_b) const {
    constexpr int64_t kPanelColumns = 2 * kBytes / sizeof(Word);
    for (int64_t k = 0; k < depth; k += kBlockWords * kPerWord<A>) {
      const int64_t span = std::min(depth - k, kBlockWords * kPerWord<A>);
      const int64_t words = divide_up(span, kPerWord<A>);
      pack<kPanelColumns>(b.from(0, k), c.columns, span, packed_b);
      for (int64_t row = 0; row < c.rows; row += kBlockRows) {
        const Target<Word> block = c.part(row, 0, kBlockRows, c.columns);
        pack<kPanelRows>(a.from(row, k), block.rows, span, packed_a);
        for (int64_t j = 0; j < block.columns; j += kPanelColumns) {
          for (int64_t i = 0; i < block.rows; i += kPanelRows) {
            multiply_panels<kBytes>(packed_a + i * words, packed_b + j * words, words,
                                    block.part(i, j, kPanelRows, kPanelColumns), accumulate || k > 0);
          }
        }
      }
    }
  }

  // With one row, packing b would cost more than the product.
  void run_one_row() const {
    Word* __restrict sums = c.data;
    const int64_t columns = c.columns;
    if (!accumulate) std::fill_n(sums, columns, 0);
    if (b.step == 1 && a.step == 1) {
      for (int64_t j = 0; j < columns; ++j) {
        const B* column = b.from(j, 0).data;
        Word sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(32)
        for (int64_t k = 0; k < depth; ++k) sum += a.data[k] * column[k];
        sums[j] += sum;
      }
      return;
    }
    for (int64_t k = 0; k < depth; ++k) {
      const A scale = a.data[k * a.step];
      const Lines<B> row = b.from(0, k);
      for (int64_t j = 0; j < columns; ++j) sums[j] += scale * row.data[j * row.apart];
    }
  }

  Lines<A> a;
  Lines<B> b;
  Target<Word> c;
  int64_t depth;
  bool accumulate;
};

// How c is cut into tasks.
struct Grid {
  Grid(const Rows& c, int64_t wanted) {
    const int64_t per_batch = divide_up(wanted, c.batches);
    const bool split_rows = c.rows > c.columns;
    const int64_t blocks = divide_up(c.columns, kBlockColumns);
    columns = round_up(divide_up(c.columns, split_rows ? blocks : round_up(blocks, per_batch)), kWidestPanel);
    across = divide_up(c.columns, columns);
    rows = round_up(divide_up(c.rows, split_rows ? per_batch : divide_up(per_batch, across)), kPanelRows);
    down = divide_up(c.rows, rows);
  }

  int64_t rows;
  int64_t columns;
  int64_t down;
  int64_t across;
};

template <typename A, typename B>
void run_task(const Factor& a, const Factor& b, const Rows& c, int64_t depth, bool accumulate,
              const Grid& grid, int64_t index, void* packed_a, void* packed_b) {
  using Word = WordOf<A>;
  const int64_t column = index % grid.across * grid.columns;
  const int64_t row = index / grid.across % grid.down * grid.rows;
  const int64_t batch = index / grid.across / grid.down;
  const Lines<A> rows{static_cast<const A*>(a.data) + batch * a.batch_stride, a.row_stride, a.column_stride};
  const Lines<B> columns{static_cast<const B*>(b.data) + batch * b.batch_stride, b.column_stride,
                         b.row_stride};
  const Target<Word> whole{static_cast<Word*>(c.data) + batch * c.batch_stride, c.row_stride, c.rows,
                           c.columns};
  const Task<A, B> task{rows.from(row, 0), columns.from(column, 0),
                        whole.part(row, column, grid.rows, grid.columns), depth, accumulate};
  if (c.rows == 1) return with_isa(allowed_isa(), [&](auto /*bytes*/) { task.run_one_row(); });
  with_isa(allowed_isa(), [&](auto bytes) {
    task.template run_packed<bytes()>(static_cast<Word*>(packed_a), static_cast<Word*>(packed_b));
  });
}

int64_t packed_bytes(int64_t lines, int64_t depth) {
  return round_up(lines * std::min(depth, kBlockWords) * static_cast<int64_t>(sizeof(double)), 64);
}

}  // namespace

BlockedGemm::BlockedGemm(Launch& launch, int threads, int64_t rows, int64_t columns, int64_t depth)
    : launch_(launch),
      threads_(threads),
      a_bytes_(packed_bytes(std::min(round_up(rows, kPanelRows), kBlockRows), depth)),
      b_bytes_(packed_bytes(std::min(round_up(columns, kWidestPanel), kBlockColumns), depth)),
      packed_(static_cast<char*>(launch.workspace(threads * (a_bytes_ + b_bytes_)))) {}

void BlockedGemm::multiply(const Factor& a, const Factor& b, const Rows& c, int64_t depth,
                           bool accumulate) const {
  const int64_t worthwhile = c.batches * c.rows * c.columns / divide_up(kTaskWork, depth);
  const int64_t workers = std::clamp<int64_t>(worthwhile, 1, threads_);
  const Grid grid(c, workers);
  const int64_t tasks = c.batches * grid.down * grid.across;
  const auto run = a.dtype == kF64  ? run_task<double, double>
                   : a.dtype == kI8 ? run_task<int8_t, int8_t>
                                    : run_task<uint8_t, int8_t>;
  launch_.parallel_for(workers, 1, [&](int64_t begin, int64_t end) {
    char* packed = packed_ + begin * (a_bytes_ + b_bytes_);
    for (int64_t task = tasks * begin / workers; task < tasks * end / workers; ++task) {
      run(a, b, c, depth, accumulate, grid, task, packed, packed + a_bytes_);
    }
  });
}

}  // namespace dlop::impl::cpu
