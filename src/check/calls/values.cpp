#include "check/calls/values.h"

#include <numeric>
#include <unordered_set>

#include "base/error.h"

namespace dlop::impl::check {
namespace {

// All of a range that is not vast, and otherwise `width` of it, as near zero as can be.
std::pair<double, double> span_of(const Range& range, double width, double vast) {
  if (range.high - range.low <= vast) return {range.low, range.high};
  if (range.low > -width / 2)
    return {range.low, std::min(range.high, range.low + std::max(width, range.low))};
  if (range.high < width / 2)
    return {std::max(range.low, range.high - std::max(width, -range.high)), range.high};
  return {-width / 2, width / 2};
}

// Floats keep clear of the ends and of excluded values, near which functions blow up. They keep a little
// clear of zero too, where an epsilon or a cancellation would now and then make sound results differ.
double choose_float(const Range& range, Random& random) {
  const auto [low, high] = usual_span(range);
  const double margin = (high - low) / 50;
  double value = random.real(low + margin, high - margin);
  if (std::abs(value) < margin / 16) value = std::copysign(margin / 16, value);
  for (const double excluded : range.excluded) {
    if (std::abs(value - excluded) < margin) value = excluded + (value < excluded ? -margin : margin);
  }
  return value;
}

// Integers often lie on the ends, where an index is off by one.
double choose_integer(const Range& range, Random& random) {
  const auto [low, high] = span_of(range, 200, 1 << 22);
  if (random.one_in(8)) return random.one_in(2) ? low : high;
  return static_cast<double>(random.between(static_cast<int64_t>(low), static_cast<int64_t>(high)));
}

// Enough integers of the range for a row of distinct ones, in no order. Chance alone would be slow to find
// the last few of a permutation.
Dims shuffled_integers(const Range& range, int64_t length, Random& random) {
  const double width = static_cast<double>(2 * (length + std::ssize(range.excluded)));
  const auto [low, high] = span_of(range, width, width);
  Dims pool(static_cast<size_t>(std::min(high - low, width)) + 1);
  std::iota(pool.begin(), pool.end(), static_cast<int64_t>(low));
  random.shuffle(pool);
  return pool;
}

void fill_row(Tensor& tensor, int64_t begin, int64_t length, const Range& range, bool zeros, Random& random) {
  constexpr int kAttempts = 200;
  const bool inexact = is_inexact(tensor.dtype);
  const Dims pool = range.distinct && !inexact ? shuffled_integers(range, length, random) : Dims{};
  size_t drawn = 0;
  const auto choose = [&] {
    if (!pool.empty()) return static_cast<double>(pool[drawn++ % pool.size()]);
    return zeros && random.one_in(4) ? 0
           : inexact                 ? choose_float(range, random)
                                     : choose_integer(range, random);
  };
  std::unordered_set<double> seen;
  for (int64_t at = begin; at < begin + length; ++at) {
    for (int attempt = 0;; ++attempt) {
      if (attempt == kAttempts)
        refuse("too few values of {} are in the domain of '{}'", describe(tensor.dtype), tensor.name);
      tensor.set(at, choose());
      const double value = tensor.get(at);
      if (range.holds(value) && (!range.distinct || seen.insert(value).second)) break;
    }
  }
  if (!range.sorted) return;
  std::vector<double> row(length);
  for (int64_t i = 0; i < length; ++i) row[i] = tensor.get(begin + i);
  std::ranges::sort(row);
  for (int64_t i = 0; i < length; ++i) tensor.set(begin + i, row[i]);
}

// Appends up to `count` indices below `limit`, in no order.
void choose_indices(Dims& indices, int64_t count, int64_t limit, ValueStyle style, Random& random) {
  std::unordered_set<int64_t> seen;
  if (limit == 0) return;
  for (int64_t left = style == ValueStyle::Smooth ? std::min(count, limit) : count; left > 0;) {
    const int64_t index = random.between(0, limit - 1);
    if (style == ValueStyle::Smooth && !seen.insert(index).second) continue;
    indices.push_back(index);
    --left;
  }
}

void choose_pattern(Tensor& tensor, int64_t stored, ValueStyle style, Random& random) {
  constexpr int64_t kMostInRow = 16;
  const int64_t rows = tensor.shape[0];
  const bool csr = tensor.format == DLOP_FORMAT_CSR;
  const bool fits_32 = tensor.shape[csr ? 1 : 0] <= INT32_MAX && stored <= INT32_MAX;
  tensor.index_dtype = fits_32 && random.one_in(2) ? kI32 : kI64;
  if (stored < 0 && style == ValueStyle::Awkward && random.one_in(10)) stored = 0;
  if (!csr)
    return choose_indices(tensor.indices, stored < 0 ? random.between(1, rows + 1) : stored, rows, style,
                          random);
  tensor.indptr = {0};
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t count = stored < 0 ? random.between(0, std::min(tensor.shape[1] + 1, kMostInRow))
                                     : stored / rows + (row < stored % rows);
    choose_indices(tensor.indices, count, tensor.shape[1], style, random);
    tensor.indptr.push_back(std::ssize(tensor.indices));
  }
}

}  // namespace

std::pair<double, double> usual_span(const Range& range) { return span_of(range, 4, 1000); }

void fill(Tensor& tensor, const Range& range, ValueStyle style, Random& random) {
  tensor.clear();
  const Dims shape = tensor.stored_shape();
  const int64_t count = tensor.size();
  const int64_t length = (range.sorted || range.distinct) && !shape.empty() ? shape.back() : count;
  const bool zeros = style == ValueStyle::Awkward && random.one_in(3);
  for (int64_t begin = 0; begin < count; begin += length)
    fill_row(tensor, begin, length, range, zeros, random);
}

Tensor make_tensor(std::string name, const Shape& shape, DlopFormat format, const Range& range,
                   ValueStyle style, Random& random) {
  Tensor tensor{std::move(name), shape.dtype, shape.dims, format};
  if (format != DLOP_FORMAT_DENSE) choose_pattern(tensor, shape.stored, style, random);
  if (shape.values.empty()) {
    fill(tensor, range, style, random);
    return tensor;
  }
  tensor.clear();
  const int64_t step = tensor.size() / std::ssize(shape.values);
  for (int64_t i = 0; i < std::ssize(shape.values); ++i) tensor.set(i * step, shape.values[i]);
  return tensor;
}

}  // namespace dlop::impl::check
