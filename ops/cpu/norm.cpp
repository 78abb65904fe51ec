// A row is read from memory once; its later passes find it in the cache.
#include <cmath>
#include <functional>

#include "cpu/loops.hpp"

namespace standard::cpu {
namespace {

// `row`, or if that is null a row of `value`s, so that the loops need no branch.
template <class T>
Row<const T> row_or(OpResource& res, const void* row, int64_t width, float value) {
  if (row != nullptr) return row_at<T>(row, width);
  T* filled = res.workspace<T>(width);
  std::fill_n(filled, width, T(value));
  return {filled, width};
}

template <class T>
Row<const T> norm_input(const Norm& job, int64_t row) {
  const auto x = row_at<T>(job.x, job.rows.width, row);
  if (job.other == nullptr) return x;
  const auto sum = row_at<T>(job.sum != nullptr ? job.sum : job.y, x.size(), row);
  simd::map(sum, x, row_at<T>(job.other, x.size(), row), [](auto a, auto b) { return a + b; });
  return sum;
}

// Stores a row's statistics, and returns its mean and 1 / deviation.
template <class T, class W = Wide<T>>
std::pair<W, W> measure(const Norm& job, const Row<const T>& x, int64_t row) {
  const double count = std::max<double>(static_cast<double>(x.size()), 1);
  const W mean = job.centred ? W(simd::reduce_sum(x) / count) : 0;
  const W squares = simd::reduce_sum(x, [=](auto v) { return (v - mean) * (v - mean); });
  const W scale = W(1 / std::sqrt(squares / count + job.eps));
  W* statistics = static_cast<W*>(job.statistics) + row * (job.centred ? 2 : 1);
  if (job.centred) *statistics++ = mean;
  *statistics = scale;
  return {mean, scale};
}

// `totals` holds the weight's gradient and then the bias's.
template <class T, class P, class W = Wide<T>>
void norm_backward_row(const NormBackward& job, const Row<const P>& weight, int64_t row,
                       const Row<W>& totals) {
  const int64_t width = job.rows.width;
  const auto x = row_at<T>(job.x, width, row), grad_y = row_at<T>(job.grad_y, width, row);
  const W* statistics = static_cast<const W*>(job.statistics) + row * (job.centred ? 2 : 1);
  const W mean = job.centred ? *statistics++ : 0;
  const W scale = *statistics;
  const auto normal = [=](const auto& v) { return (v - mean) * scale; };
  if (job.grad_weight != nullptr || job.grad_bias != nullptr) {
    simd::update(totals.sliced(0, width), totals.sliced(width, 2 * width), grad_y, x,
                 [=](auto& of_weight, auto& of_bias, auto grad, auto v) {
                   of_weight += grad * normal(v);
                   of_bias += grad;
                 });
  }
  if (job.grad_x == nullptr) return;

  const auto count = static_cast<W>(width);
  const W shift = job.centred ? simd::reduce_sum(grad_y, weight, std::multiplies()) / count : 0;
  const W slope =
      simd::reduce_sum(grad_y, weight, x, [=](auto grad, auto w, auto v) { return grad * w * normal(v); }) /
      count;
  const auto gradient = [=](auto grad, auto w, auto v) {
    return (grad * w - shift - normal(v) * slope) * scale;
  };
  const auto grad_x = row_at<T>(job.grad_x, width, row);
  if (job.grad_extra == nullptr) return simd::map(grad_x, grad_y, weight, x, gradient);
  simd::map(grad_x, grad_y, weight, x, row_at<T>(job.grad_extra, width, row),
            [=](auto grad, auto w, auto v, auto extra) { return gradient(grad, w, v) + extra; });
}

}  // namespace

void norm(OpResource& res, const Norm& job) {
  dispatch_norm(job, [&]<class T, class P>(T, P) {
    const int64_t width = job.rows.width;
    const auto weight = row_or<P>(res, job.weight, width, 1);
    const auto bias = row_or<P>(res, job.bias, width, -0.0F);  // which leaves a zero's sign
    const int64_t grain = divide_up(kElementsPerThread, std::max<int64_t>(width, 1));
    res.parallel_for(job.rows.count, grain, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const auto x = norm_input<T>(job, row);
        const auto found = measure(job, x, row);
        simd::map(row_at<T>(job.y, width, row), x, weight, bias,
                  [=](auto v, auto w, auto b) { return (v - found.first) * found.second * w + b; });
      }
    });
  });
}

void norm_backward(OpResource& res, const NormBackward& job) {
  dispatch_norm(job, [&]<class T, class P>(T, P) {
    const int64_t width = job.rows.width;
    const auto weight = row_or<P>(res, job.weight, width, 1);
    const auto sums = res.parallel_sum<Wide<T>>(job.rows.count, rows_per_total(job.rows), 2 * width,
                                                [&](int64_t begin, int64_t end, auto totals) {
                                                  for (int64_t row = begin; row < end; ++row)
                                                    norm_backward_row<T>(job, weight, row, totals);
                                                });
    if (job.grad_weight != nullptr) convert(row_at<P>(job.grad_weight, width), sums.sliced(0, width));
    if (job.grad_bias != nullptr) convert(row_at<P>(job.grad_bias, width), sums.sliced(width, 2 * width));
  });
}

}  // namespace standard::cpu
