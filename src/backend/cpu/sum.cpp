// Sums are taken in double, in an order that the shapes and strides alone decide.
#include "backend/cpu/isa.h"
#include "backend/cpu/loop_nest.h"
#include "backend/cpu/narrow_floats.h"
#include "backend/cpu/operations.h"

namespace dlop::impl::cpu {
namespace {

constexpr int64_t kTile = 1024;        // neighbouring outputs that are summed side by side
constexpr int64_t kEnoughTasks = 64;   // with fewer tiles than this, long sums are cut into slices
constexpr int64_t kTaskTerms = 32768;  // the least work for a slice or a thread

template <typename T>
double sum_run(const T* from, int64_t length, int64_t stride) {
  constexpr int64_t kLanes = 16;
  double total = 0;
  int64_t i = 0;
  if (stride == 1 && length >= kLanes) {
    std::array<double, kLanes> lanes{};
    for (; i + kLanes <= length; i += kLanes) {
#pragma omp simd
      for (int64_t j = 0; j < kLanes; ++j) lanes[j] += convert<double>(from[i + j]);
    }
    for (const double lane : lanes) total += lane;
  }
  for (; i < length; ++i) total += convert<double>(from[i * stride]);
  return total;
}

template <typename T>
class Summation {
 public:
  Summation(const DLTensor& from, const DLTensor& to)
      : from_(static_cast<const T*>(from.data)), to_(static_cast<T*>(to.data)) {
    for (int i = 0; i < to.ndim; ++i) {
      if (to.shape[i] == 1) {
        terms_.add({from.shape[i], from.strides[i], 0});
      } else {
        outputs_.add({to.shape[i], from.strides[i], to.strides[i]});
      }
    }
    terms_.simplify(&Loop::from);
    outputs_.simplify(&Loop::from);
    columns_ = outputs_.remove(outputs_.depth() - 1);
    side_by_side_ = columns_.size > 1 && std::abs(columns_.from) < std::abs(terms_.inner().from);
    width_ = side_by_side_ ? kTile : std::clamp<int64_t>(kTaskTerms / terms_.count(), 1, kTile);
    width_ = std::min(width_, columns_.size);
  }

  void run(Launch& launch) const {
    const int64_t tiles = outputs_.count() * divide_up(columns_.size, width_);
    const int64_t terms = terms_.count();
    const int64_t most = std::max<int64_t>(1, std::min(terms * width_ / kTaskTerms, kEnoughTasks / tiles));
    const int64_t slice = divide_up(terms, most);
    const int64_t slices = divide_up(terms, slice);
    if (slices == 1) {
      return launch.parallel_for(tiles, divide_up(kTaskTerms, terms * width_),
                                 [&](int64_t begin, int64_t end) {
                                   std::array<double, kTile> totals;
                                   for (int64_t index = begin; index < end; ++index) {
                                     add_terms(tile(index), 0, terms, totals.data());
                                     store(tile(index), totals.data());
                                   }
                                 });
    }
    auto* partial = static_cast<double*>(launch.workspace(tiles * slices * width_ * sizeof(double)));
    launch.parallel_for(tiles * slices, 1, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t first = task % slices * slice;
        add_terms(tile(task / slices), first, std::min(first + slice, terms), partial + task * width_);
      }
    });
    for (int64_t index = 0; index < tiles; ++index) {
      const Tile whole = tile(index);
      double* totals = partial + index * slices * width_;
      for (int64_t other = 1; other < slices; ++other) {
        for (int64_t i = 0; i < whole.width; ++i) totals[i] += totals[other * width_ + i];
      }
      store(whole, totals);
    }
  }

 private:
  struct Tile {
    const T* from;
    T* to;
    int64_t width;
  };

  Tile tile(int64_t index) const {
    const int64_t per_row = divide_up(columns_.size, width_);
    const int64_t column = index % per_row * width_;
    const auto at = outputs_.offsets(index / per_row);
    return {from_ + at.from + column * columns_.from, to_ + at.to + column * columns_.to,
            std::min(width_, columns_.size - column)};
  }

  void add_terms(const Tile tile, int64_t begin, int64_t end, double* __restrict totals) const {
    std::fill_n(totals, tile.width, 0.0);
    const int64_t down = terms_.inner().from;
    const int64_t across = columns_.from;
    with_isa(best_isa(), [&](auto /*bytes*/) {
      terms_.for_each_run(begin, end, [&](LoopNest::Offsets at, int64_t length) {
        const T* first = tile.from + at.from;
        if (!side_by_side_) {
          for (int64_t i = 0; i < tile.width; ++i) totals[i] += sum_run(first + i * across, length, down);
          return;
        }
        for (int64_t row = 0; row < length; ++row) {
          for (int64_t i = 0; i < tile.width; ++i)
            totals[i] += convert<double>(first[row * down + i * across]);
        }
      });
    });
  }

  void store(const Tile& tile, const double* totals) const {
    for (int64_t i = 0; i < tile.width; ++i) tile.to[i * columns_.to] = convert<T>(totals[i]);
  }

  const T* from_;
  T* to_;
  LoopNest terms_;
  LoopNest outputs_;  // without `columns_`
  Loop columns_;
  bool side_by_side_;  // whether a tile's outputs lie nearer in `from` than one output's terms do
  int64_t width_;
};

}  // namespace

void sum(Launch& launch, const DLTensor& from, const DLTensor& to) {
  with_float_type(to.dtype, [&]<typename T>(T) { Summation<T>(from, to).run(launch); });
}

}  // namespace dlop::impl::cpu
