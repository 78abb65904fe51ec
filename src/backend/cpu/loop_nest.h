#pragma once

#include <lib_api.h>

#include <algorithm>
#include <array>

namespace dlop::impl::cpu {

// One loop over two tensors. Strides are in elements.
struct Loop {
  int64_t size;
  int64_t from;
  int64_t to;
};

// Nested loops over two tensors, outermost first.
class LoopNest {
 public:
  void add(const Loop& loop) {
    if (loop.size != 1) loops_[depth_++] = loop;
  }

  // Puts the loops with the shortest `stride` innermost, and joins those that continue each other.
  // At least one is left.
  void simplify(int64_t Loop::* stride) {
    for (int i = 1; i < depth_; ++i) {
      for (int j = i; j > 0 && std::abs(loops_[j - 1].*stride) < std::abs(loops_[j].*stride); --j) {
        std::swap(loops_[j - 1], loops_[j]);
      }
    }
    if (depth_ == 0) loops_[depth_++] = {1, 1, 1};
    int last = 0;
    for (int i = 1; i < depth_; ++i) {
      const Loop& inner = loops_[i];
      if (loops_[last].from == inner.from * inner.size && loops_[last].to == inner.to * inner.size) {
        loops_[last] = {loops_[last].size * inner.size, inner.from, inner.to};
      } else {
        loops_[++last] = inner;
      }
    }
    depth_ = last + 1;
  }

  Loop remove(int index) {
    const Loop removed = loops_[index];
    std::copy(loops_.begin() + index + 1, loops_.begin() + depth_, loops_.begin() + index);
    --depth_;
    return removed;
  }

  int depth() const { return depth_; }
  const Loop& operator[](int index) const { return loops_[index]; }
  const Loop& inner() const { return loops_[depth_ - 1]; }

  int64_t count() const {
    int64_t count = 1;
    for (int i = 0; i < depth_; ++i) count *= loops_[i].size;
    return count;
  }

  struct Offsets {
    int64_t from = 0;
    int64_t to = 0;
  };
  Offsets offsets(int64_t step) const {
    Offsets at;
    for (int i = depth_ - 1; i >= 0 && step > 0; step /= loops_[i--].size) {
      at.from += step % loops_[i].size * loops_[i].from;
      at.to += step % loops_[i].size * loops_[i].to;
    }
    return at;
  }

  // Covers steps [begin, end) with calls of `visit(offsets, length)`, each a run of the inner loop.
  template <typename Visit>
  void for_each_run(int64_t begin, int64_t end, const Visit& visit) const {
    std::array<int64_t, DLOP_MAX_RANK> index;
    const Loop run = inner();
    int64_t skipped = begin % run.size;
    int64_t rest = begin / run.size;
    for (int i = depth_ - 2; i >= 0; rest /= loops_[i--].size) index[i] = rest % loops_[i].size;
    Offsets row = offsets(begin - skipped);
    while (begin < end) {
      const int64_t length = std::min(run.size - skipped, end - begin);
      visit(Offsets{row.from + skipped * run.from, row.to + skipped * run.to}, length);
      begin += length;
      skipped = 0;
      for (int i = depth_ - 2; i >= 0; --i) {
        const int64_t move = ++index[i] < loops_[i].size ? 1 : 1 - loops_[i].size;
        row.from += move * loops_[i].from;
        row.to += move * loops_[i].to;
        if (move == 1) break;
        index[i] = 0;
      }
    }
  }

 private:
  std::array<Loop, DLOP_MAX_RANK> loops_;
  int depth_ = 0;
};

inline int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

}  // namespace dlop::impl::cpu
