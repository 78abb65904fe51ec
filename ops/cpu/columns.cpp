// A bias's gradient, summed from a few rows at a time while the activation's gradient is still in the cache.
#include "cpu/loops.hpp"

namespace standard::cpu {
namespace {

constexpr int64_t kElementsInCache = 4096;
constexpr int64_t kRowsAtOnce = 8;
constexpr int64_t kFewRows = 256;

// Elements [at, end) of grad_x.
template <class T>
void activation_gradient(const BiasGradient& job, int64_t at, int64_t end) {
  using W = Wide<T>;
  const auto run = [&](const W* x, const W* grad_y, W* grad_x, int64_t count) {
    const void* inputs[] = {x, grad_y};
    void* outputs[] = {grad_x};
    const DlopTileLoop loop = sizeof(W) == 4 ? job.function->loop_f32 : job.function->loop_f64;
    dlop::check(loop(job.function->context, inputs, outputs, nullptr, count));
  };
  const T* x = static_cast<const T*>(job.x);
  const T* grad_y = static_cast<const T*>(job.grad_y);
  T* grad_x = static_cast<T*>(job.grad_x);
  if constexpr (std::is_same_v<T, W>) {
    const int64_t whole = (end - at) / DLOP_TILE_STEP * DLOP_TILE_STEP;
    if (whole > 0) run(x + at, grad_y + at, grad_x + at, whole);
    at += whole;
  }
  constexpr int64_t kTile = 512;
  alignas(64) W tiles[2][kTile];
  for (; at < end; at += kTile) {
    const int64_t count = std::min(kTile, end - at);
    const int64_t padded = divide_up(count, DLOP_TILE_STEP) * DLOP_TILE_STEP;
    convert(Row<W>(tiles[0], count), Row<const T>(x + at, count));
    convert(Row<W>(tiles[1], count), Row<const T>(grad_y + at, count));
    for (W* tile : tiles) std::fill(tile + count, tile + padded, 0);
    run(tiles[0], tiles[1], tiles[1], padded);
    convert(Row<T>(grad_x + at, count), Row<const W>(tiles[1], count));
  }
}

// Adds the first `totals.size()` columns of some rows. Eight at a time saves most of the stores.
template <class T>
void add_rows(const T* from, int64_t rows, int64_t width, const Row<Wide<T>>& totals) {
  const auto row = [&](int64_t at) { return Row<const T>(from + at * width, totals.size()); };
  const auto add = [](auto& total, const auto&... terms) { total += (... + terms); };
  for (; rows >= kRowsAtOnce; rows -= kRowsAtOnce, from += kRowsAtOnce * width)
    simd::update(totals, row(0), row(1), row(2), row(3), row(4), row(5), row(6), row(7), add);
  for (; rows > 0; --rows, from += width) simd::update(totals, row(0), add);
}

// Threads take columns of their own, so there is nothing to join.
template <class T>
void sum_few_rows(OpResource& res, const T* from, int64_t rows, int64_t width, T* sums) {
  constexpr int64_t kColumns = 2048;
  const int64_t grain = divide_up(kElementsPerThread, std::max<int64_t>(rows, 1));
  res.parallel_for(width, grain, [&](int64_t at, int64_t end) {
    for (alignas(64) Wide<T> memory[kColumns]; at < end; at += kColumns) {
      const Row<Wide<T>> totals(memory, std::min(kColumns, end - at));
      std::fill_n(memory, totals.size(), 0);
      if (rows > 0) add_rows(from + at, rows, width, totals);
      convert(Row<T>(sums + at, totals.size()), totals);
    }
  });
}

}  // namespace

void bias_gradient(OpResource& res, const BiasGradient& job) {
  const int64_t width = job.rows.width;
  if (width == 0) return;
  dlop::dispatch_float(job.rows.dtype, [&]<class T>(T) {
    const bool activated = job.activation != Activation::none;
    const T* terms = static_cast<const T*>(activated ? job.grad_x : job.grad_y);
    if (!activated && job.grad_bias != nullptr && job.rows.count <= kFewRows)
      return sum_few_rows(res, terms, job.rows.count, width, static_cast<T*>(job.grad_bias));
    const bool smooth = activated && job.activation != Activation::relu;
    const int64_t group = kRowsAtOnce * divide_up(kElementsInCache, kRowsAtOnce * width);
    const int64_t grain = rows_per_total(job.rows, smooth ? kElementsPerThread / 8 : kElementsPerThread);
    const auto sums =
        res.parallel_sum<Wide<T>>(job.rows.count, grain, width, [&](int64_t row, int64_t end, auto totals) {
          for (; row < end; row += group) {
            const int64_t rows = std::min(group, end - row);
            if (activated) activation_gradient<T>(job, row * width, (row + rows) * width);
            add_rows(terms + row * width, rows, width, totals);
          }
        });
    if (job.grad_bias != nullptr) convert(row_at<T>(job.grad_bias, width), sums);
  });
}

}  // namespace standard::cpu
