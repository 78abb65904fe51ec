// A row is read from memory once; its later passes find it in the cache.
#include <cmath>

#include "cpu/loops.hpp"

namespace standard::cpu {
namespace {

// `row`, or if that is null a row of `value`s, so that the loops need no branch.
template <class T>
const T* row_or(OpResource& res, const void* row, int64_t width, float value) {
  if (row != nullptr) return static_cast<const T*>(row);
  T* filled = res.workspace<T>(width);
  std::fill_n(filled, width, T(value));
  return filled;
}

template <class T, class P>
void norm_row(const Norm& job, const P* weight, const P* bias, int64_t row) {
  using W = Wide<T>;
  const int64_t width = job.rows.width;
  const T* x = static_cast<const T*>(job.x) + row * width;
  T* y = static_cast<T*>(job.y) + row * width;
  if (job.other != nullptr) {
    const T* other = static_cast<const T*>(job.other) + row * width;
    T* sum = job.sum != nullptr ? static_cast<T*>(job.sum) + row * width : y;
    each(width, [=](int64_t i) { sum[i] = T(W(x[i]) + W(other[i])); });
    x = sum;
  }
  const double count = std::max<double>(static_cast<double>(width), 1);
  const W mean = job.centred ? W(sum_of(width, [=](int64_t i) { return W(x[i]); }) / count) : 0;
  const double squares = sum_of(width, [=](int64_t i) { return (W(x[i]) - mean) * (W(x[i]) - mean); });
  const W scale = W(1 / std::sqrt(squares / count + job.eps));
  each(width, [=](int64_t i) { y[i] = T((W(x[i]) - mean) * scale * W(weight[i]) + W(bias[i])); });

  W* statistics = static_cast<W*>(job.statistics) + row * (job.centred ? 2 : 1);
  if (job.centred) *statistics++ = mean;
  *statistics = scale;
}

// `totals` holds the weight's gradient and then the bias's.
template <class T, class P>
void norm_backward_row(const NormBackward& job, const P* weight, int64_t row, Wide<T>* totals) {
  using W = Wide<T>;
  const int64_t width = job.rows.width;
  const T* x = static_cast<const T*>(job.x) + row * width;
  const T* grad_y = static_cast<const T*>(job.grad_y) + row * width;
  const W* statistics = static_cast<const W*>(job.statistics) + row * (job.centred ? 2 : 1);
  const W mean = job.centred ? *statistics++ : 0;
  const W scale = *statistics;
  const auto normal = [=](int64_t i) { return (W(x[i]) - mean) * scale; };
  const auto weighted = [=](int64_t i) { return W(grad_y[i]) * W(weight[i]); };
  if (job.grad_weight != nullptr || job.grad_bias != nullptr) {
    each(width, [=](int64_t i) {
      const W grad = grad_y[i];
      totals[i] += grad * normal(i);
      totals[width + i] += grad;
    });
  }
  if (job.grad_x == nullptr) return;

  const auto count = static_cast<double>(width);
  const W shift = job.centred ? W(sum_of(width, weighted) / count) : 0;
  const W slope = W(sum_of(width, [=](int64_t i) { return weighted(i) * normal(i); }) / count);
  const auto gradient = [=](int64_t i) { return (weighted(i) - shift - normal(i) * slope) * scale; };
  T* grad_x = static_cast<T*>(job.grad_x) + row * width;
  if (job.grad_extra == nullptr) return each(width, [=](int64_t i) { grad_x[i] = T(gradient(i)); });
  const T* extra = static_cast<const T*>(job.grad_extra) + row * width;
  each(width, [=](int64_t i) { grad_x[i] = T(gradient(i) + W(extra[i])); });
}

}  // namespace

void norm(OpResource& res, const Norm& job) {
  dispatch_norm(job, [&]<class T, class P>(T, P) {
    const P* weight = row_or<P>(res, job.weight, job.rows.width, 1);
    const P* bias = row_or<P>(res, job.bias, job.rows.width, -0.0F);  // which leaves a zero's sign
    const int64_t grain = divide_up(kElementsPerThread, std::max<int64_t>(job.rows.width, 1));
    res.parallel_for(job.rows.count, grain, [&](int64_t begin, int64_t end) {
      dlop::vectorized([&] {
        for (int64_t row = begin; row < end; ++row) norm_row<T>(job, weight, bias, row);
      });
    });
  });
}

void norm_backward(OpResource& res, const NormBackward& job) {
  dispatch_norm(job, [&]<class T, class P>(T, P) {
    const int64_t width = job.rows.width;
    const P* weight = row_or<P>(res, job.weight, width, 1);
    const ColumnSums<P> sums(res, job.rows, 2 * width);
    sums.run([&](int64_t begin, int64_t end, Wide<T>* totals) {
      for (int64_t row = begin; row < end; ++row) norm_backward_row<T>(job, weight, row, totals);
    });
    sums.store(0, width, job.grad_weight);
    sums.store(width, width, job.grad_bias);
  });
}

}  // namespace standard::cpu
