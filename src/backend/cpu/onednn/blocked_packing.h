// Copies parts of a and of b into the order in which the kernel reads them.
#pragma once

#include <algorithm>

#include "backend/cpu/loop_nest.h"
#include "backend/cpu/transpose.h"

namespace dlop::impl::cpu::blocked {

// A packed word is a float, a double, or two neighbours along K as 16-bit integers. Sums have the same type.
template <typename Element>
using WordOf = std::conditional_t<std::is_floating_point_v<Element>, Element, uint32_t>;
template <typename Element>
constexpr int64_t kPerWord = std::is_floating_point_v<Element> ? 1 : 2;

// Rows of a, or columns of b.
template <typename Element>
struct Lines {
  Lines from(int64_t line, int64_t k) const { return {data + line * apart + k * step, apart, step}; }

  WordOf<Element> word(int64_t line, int64_t k, bool whole) const {
    const Element* first = data + line * apart + k * step;
    if constexpr (std::is_floating_point_v<Element>) {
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
      if constexpr (std::is_floating_point_v<Element>) {
        constexpr int64_t kSize = sizeof(Element);
        constexpr int64_t kSide = 16 / kSize;
        for (; panel.step == 1 && k + kSide <= depth; k += kSide, packed += kSide * kWidth) {
#pragma GCC unroll 8
          for (int64_t i = 0; i < kWidth; i += kSide) {
            const int64_t line = std::min(i, kWidth - kSide);  // the last square may overlap another
            transpose_square<Element>(reinterpret_cast<const char*>(panel.from(line, k).data),
                                      panel.apart * kSize, reinterpret_cast<char*>(packed + line),
                                      kWidth * kSize, std::make_index_sequence<kSide>{});
          }
        }
      }
      panel.apart == 1 ? pack_whole({panel.data, 1, panel.step}) : pack_whole({panel.data, panel.apart, 1});
    }
    const int64_t words = divide_up(depth - k, kPerWord<Element>);
    if (first + kWidth > count) std::fill_n(packed, words * kWidth, 0);
    for (int64_t i = 0; words > 0 && i < std::min(kWidth, count - first); ++i) {
      for (int64_t word = 0, at = k; word < words; ++word, at += kPerWord<Element>)
        packed[word * kWidth + i] = panel.word(i, at, at + 1 < depth);
    }
    packed += words * kWidth;
  }
}

// Fetches lines that are yet to be packed into the second-level cache, in so many equal parts.
class Lookahead {
 public:
  template <typename Element>
  Lookahead(const Lines<Element> lines, int64_t count, int64_t depth, int64_t parts)
      : run_(reinterpret_cast<const char*>(lines.data)),
        run_bytes_((lines.step == 1 ? depth : count) * sizeof(Element)),
        apart_((lines.step == 1 ? lines.apart : lines.step) * sizeof(Element)),
        left_((lines.step == 1 ? count : depth) * divide_up(run_bytes_, kCacheLine)),
        part_(divide_up(left_, parts)) {}

  void fetch_part() {
    for (const int64_t stop = std::max<int64_t>(left_ - part_, 0); left_ > stop; --left_) {
      __builtin_prefetch(run_ + offset_, 0, 2);
      offset_ += kCacheLine;
      if (offset_ >= run_bytes_) run_ += apart_, offset_ = 0;
    }
  }

 private:
  static constexpr int64_t kCacheLine = 64;

  const char* run_;  // of bytes that lie side by side
  int64_t run_bytes_;
  int64_t apart_;
  int64_t left_;
  int64_t part_;
  int64_t offset_ = 0;
};

}  // namespace dlop::impl::cpu::blocked
