#include "backend/cpu/onednn/conv/pieces.h"

#include "backend/cpu/loop_nest.h"

namespace dlop::impl::cpu {
namespace {

// What is in a piece's input and output, as long as they stay in the second-level cache beside the weights.
constexpr double kCachedElements = 96 << 10;
constexpr int64_t kSliceStep = 64;  // filters; oneDNN's kernels take up to this many at once

// Costs, counted in multiplications.
constexpr double kStart = 1 << 17;  // of a piece
constexpr double kMove = 12;        // an element of x or y, within the cache
constexpr double kSpill = 48;       // one that has to leave it
constexpr double kReadWeight = 16;  // a weight, once for each piece
constexpr double kArrangeWeight = 32;

double cost_of(const DlopConv& conv, const Pieces& pieces, int threads) {
  const auto elements = [&](const DLTensor& tensor, int64_t channels, int64_t lines) {
    const int64_t line = element_count(tensor) / tensor.shape[0] / tensor.shape[1] / tensor.shape[2];
    return static_cast<double>(line) * pieces.images * channels * lines;
  };
  const double x = elements(*conv.x, conv.x->shape[1], pieces.input_lines);
  const double y = elements(*conv.y, pieces.filters, pieces.lines);
  const auto taps = static_cast<double>(element_count(*conv.w)) / conv.w->shape[0];
  const double weights = taps * pieces.filters;
  const double piece =
      kStart + y * taps + weights * kReadWeight + (x + y) * (x + y <= kCachedElements ? kMove : kSpill);
  return piece * divide_up(pieces.count(), threads) +
         weights * kArrangeWeight * divide_up(pieces.slices, threads);
}

// Calls `take(size)` with each size of a part, when `total` is cut into nearly equal ones.
template <typename Take>
void for_each_part_size(int64_t total, const Take& take) {
  for (int64_t size = total; size > 1; size = divide_up(total, divide_up(total, size - 1))) take(size);
  take(1);
}

}  // namespace

Pieces Pieces::choose(const DlopConv& conv, int threads) {
  const int64_t images = conv.x->shape[0];
  const int64_t filters = conv.w->shape[0];
  const int64_t lines = conv.y->shape[2];
  const int64_t input_lines = conv.x->shape[2];
  Pieces best{images, filters, lines, input_lines, 1, 1, 1};
  double least = cost_of(conv, best, threads);
  const auto consider = [&](const Pieces& pieces) {
    if (const double cost = cost_of(conv, pieces, threads); cost < least) least = cost, best = pieces;
  };
  const int64_t steps = conv.groups == 1 && filters % kSliceStep == 0 ? filters / kSliceStep : 1;
  for_each_part_size(steps, [&](int64_t size) {
    if (steps % size != 0) return;
    const int64_t slices = steps / size;
    for_each_part_size(images, [&](int64_t stack) {
      consider({stack, filters / slices, lines, input_lines, divide_up(images, stack), 1, slices});
    });
    for_each_part_size(lines, [&](int64_t band) {
      // No shorter than a stride, so that a band is as ordinary a convolution as the whole.
      const int64_t needed = (band - 1) * conv.stride[0] + std::max(reach_of(conv, 0), conv.stride[0]);
      if (band < lines && needed <= input_lines)
        consider({1, filters / slices, band, needed, images, divide_up(lines, band), slices});
    });
  });
  return best;
}

}  // namespace dlop::impl::cpu
