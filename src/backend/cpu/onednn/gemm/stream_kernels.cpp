#include "backend/cpu/onednn/gemm/stream_kernels.h"

#include <bit>

#include "backend/cpu/onednn/lanes.h"
#include "backend/cpu/onednn/plans.h"

namespace dlop::impl::cpu {
namespace {

template <typename Word, typename Element, int kBytes, int64_t kRows>
class Kernels {
 public:
  Kernels(const Matrices& few, const Matrices& large, const Matrices& sums)
      : few_(static_cast<const Word*>(few.data)),
        large_(static_cast<const Element*>(large.data)),
        sums_(static_cast<Word*>(sums.data)),
        rows_(few.rows),
        depth_(large.rows),
        columns_(large.columns),
        few_stride_(few.row_stride),
        apart_(large.has_dense_rows() ? large.row_stride : large.column_stride),
        sums_stride_(sums.row_stride) {}

  // For dense rows in the large matrix. It goes along some of them at once, as the processor's prefetcher
  // can.
  void add_scaled_rows() const {
    constexpr int64_t kVectors = std::min<int64_t>(kRegisters / 2 / kRows, 4);
    const int64_t whole = columns_ / kLanes * kLanes;
    for (int64_t k = 0; k < depth_; k += kAtOnce) {
      const int64_t end = std::min(k + kAtOnce, depth_);
      int64_t j = 0;
      for (; j + kVectors * kLanes <= whole; j += kVectors * kLanes) add_tile<kVectors>(k, end, j, j);
      for (; j < whole; j += kLanes) add_tile<1>(k, end, j, j);
      // The last columns are read with some that are done already, and summed in the margin.
      if (whole < columns_) add_tile<1>(k, end, columns_ - kLanes, whole + kLanes);
    }
    for (Word* row = sums_; whole < columns_ && row != sums_ + rows_ * sums_stride_; row += sums_stride_) {
      for (int64_t j = whole; j < columns_; ++j) row[j] = row[j + whole + 2 * kLanes - columns_];
    }
  }

  // For dense columns in the large matrix.
  void add_dot_products() const {
    constexpr int64_t kColumns = std::min<int64_t>(kRegisters * 3 / 4 / kRows, 4);
    for (int64_t j = 0; j < columns_; j += kColumns) {
      for (int64_t row = 0; row < rows_; row += kRows) add_dots<kColumns>(row, j);
    }
  }

 private:
  using Lanes = Vector<Word, kBytes>;
  static constexpr int64_t kLanes = kBytes / sizeof(Word);
  static constexpr int64_t kAtOnce = kRows < 8 ? 8 : 16;  // rows of the large matrix
  static constexpr int64_t kRegisters = kBytes == 64 ? 32 : 16;

  template <int64_t kColumns, typename Step>
  static void each(const Step& step) {
#pragma GCC unroll 24
    for (int64_t i = 0; i < kRows * kColumns; ++i) step(i / kColumns, i % kColumns);
  }

  template <int64_t kVectors>
  void add_tile(int64_t first, int64_t end, int64_t column, int64_t place) const {
    for (int64_t row = 0; row < rows_; row += kRows) {
      Word* target = sums_ + row * sums_stride_ + place;
      Lanes sums[kRows][kVectors];
      each<kVectors>(
          [&](int64_t i, int64_t j) { load_lanes(target + i * sums_stride_ + j * kLanes, sums[i][j]); });
      const Element* source = large_ + first * apart_ + column;
      for (int64_t k = first; k < end; ++k, source += apart_) {
        Lanes terms[kVectors];
#pragma GCC unroll 4
        for (int64_t j = 0; j < kVectors; ++j) {
          load_lanes(source + j * kLanes, terms[j]);
          if (j * kLanes * sizeof(Element) % 64 == 0)
            __builtin_prefetch(source + kAtOnce * apart_ + j * kLanes, 0, 2);
        }
        each<kVectors>(
            [&](int64_t i, int64_t j) { sums[i][j] += terms[j] * few_[(row + i) * few_stride_ + k]; });
      }
      each<kVectors>(
          [&](int64_t i, int64_t j) { store_lanes(sums[i][j], target + i * sums_stride_ + j * kLanes); });
    }
  }

  template <int64_t kColumns>
  void add_dots(int64_t row, int64_t column) const {
    // Past the last column it repeats that one, and sums it in the margin.
    const Element* sources[kColumns];
    for (int64_t j = 0; j < kColumns; ++j) sources[j] = large_ + std::min(column + j, columns_ - 1) * apart_;
    Lanes sums[std::bit_ceil(size_t{kRows * kColumns})] = {};
    const auto add = [&](int64_t k, const auto& filter) {
      Lanes terms[kColumns];
#pragma GCC unroll 4
      for (int64_t j = 0; j < kColumns; ++j) {
        load_lanes(sources[j] + k, terms[j]);
        __builtin_prefetch(sources[j] + kColumns * apart_ + k, 0, 2);
        filter(terms[j]);
      }
#pragma GCC unroll 8
      for (int64_t i = 0; i < kRows; ++i) {
        Lanes factor;
        load_lanes(few_ + (row + i) * few_stride_ + k, factor);
        filter(factor);
#pragma GCC unroll 4
        for (int64_t j = 0; j < kColumns; ++j) sums[i * kColumns + j] += factor * terms[j];
      }
    };
    for (int64_t k = 0; k + kLanes <= depth_; k += kLanes) add(k, [](Lanes&) {});
    if (const int64_t left = depth_ % kLanes; left > 0) {
      add(depth_ - kLanes, [left](Lanes& lanes) { clear_all_but_last(lanes, left); });
    }
    fold(sums, std::make_index_sequence<kLanes>{});
    constexpr int64_t kFolded = (kRows * kColumns + kLanes - 1) / kLanes;
    Word totals[kFolded * kLanes];
#pragma GCC unroll 16
    for (int64_t i = 0; i < kFolded; ++i) store_lanes(sums[i], totals + i * kLanes);
    Word* target = sums_ + row * sums_stride_ + column;
    each<kColumns>([&](int64_t i, int64_t j) { target[i * sums_stride_ + j] += totals[i * kColumns + j]; });
  }

  static void clear_all_but_last(Lanes& lanes, int64_t count) {
    using Bits = Vector<int64_t, kBytes>;
    static constexpr std::array<int64_t, 16> kZerosThenOnes{0,  0,  0,  0,  0,  0,  0,  0,
                                                            -1, -1, -1, -1, -1, -1, -1, -1};
    Bits mask;
    std::memcpy(&mask, reinterpret_cast<const char*>(&kZerosThenOnes[8]) - (kLanes - count) * sizeof(Word),
                kBytes);
    lanes = reinterpret_cast<Lanes>(reinterpret_cast<Bits>(lanes) & mask);
  }

  // Adds up the lanes of each vector, and leaves the totals side by side at the start of the array.
  template <size_t kCount, size_t... kLane>
  static void fold(Lanes (&sums)[kCount], std::index_sequence<kLane...> /*lanes*/) {
#pragma GCC unroll 4
    for (size_t share = 2; share <= kLanes; share *= 2) {
      const size_t left = kCount > share ? kCount / share : 1;
#pragma GCC unroll 16
      for (size_t i = 0; i < left; ++i) {
        const Lanes first = sums[2 * i];
        const Lanes second = sums[2 * i + 1];
        sums[i] = __builtin_shufflevector(first, second, (2 * kLane)...) +
                  __builtin_shufflevector(first, second, (2 * kLane + 1)...);
      }
    }
  }

  const Word* few_;
  const Element* large_;
  Word* sums_;
  int64_t rows_;
  int64_t depth_;
  int64_t columns_;
  int64_t few_stride_;
  int64_t apart_;
  int64_t sums_stride_;
};

template <typename Word, typename Element, Isa kIsa, int64_t kRows = stream_rows(kIsa)>
void add_as(const Matrices& few, const Matrices& large, const Matrices& sums) {
  if constexpr (kRows > 1) {
    if (few.rows < kRows) return add_as<Word, Element, kIsa, kRows / 2>(few, large, sums);
  }
  using Chosen = Kernels<Word, Element, static_cast<int>(kIsa), kRows>;
  if (large.has_dense_rows()) {
    with_isa<kIsa>([&](auto /*bytes*/) { Chosen(few, large, sums).add_scaled_rows(); });
  } else {
    with_isa<kIsa>([&](auto /*bytes*/) { Chosen(few, large, sums).add_dot_products(); });
  }
}

template <Isa kIsa>
void add_for(const Matrices& few, const Matrices& large, const Matrices& sums) {
  (large.dtype == kF32    ? add_as<float, float, kIsa>
   : large.dtype == kBf16 ? add_as<float, Bf16, kIsa>
   : large.dtype == kF16  ? add_as<float, F16, kIsa>
   : large.dtype == kF64  ? add_as<double, double, kIsa>
                          : add_as<uint32_t, int8_t, kIsa>)(few, large, sums);
}

}  // namespace

void add_streamed(const Matrices& few, const Matrices& large, const Matrices& sums) {
  const Isa isa = allowed_isa();
  (isa == Isa::kAvx512 ? add_for<Isa::kAvx512>
   : isa == Isa::kAvx2 ? add_for<Isa::kAvx2>
                       : add_for<Isa::kSse2>)(few, large, sums);
}

}  // namespace dlop::impl::cpu
