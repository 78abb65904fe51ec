// A block takes a row at a time. Each thread keeps one pack of the row in registers, so a row of up to 1024
// packs is read once; the rest of a longer one is read again in each pass.
#include "cuda/cuda.cuh"

namespace standard::cuda {
namespace {

template <class T>
int threads_for(int64_t width) {
  const int64_t warps = divide_up(width, kPackSize<T> * kWarp);
  return static_cast<int>(std::clamp<int64_t>(warps * kWarp, kWarp, kMostThreads));
}

// The packs of a row that fall to this thread. In a `Plain` row all are whole and aligned, and no thread has
// two.
template <class T, bool Plain>
struct Columns {
  static constexpr int kSize = kPackSize<T>;

  __device__ int64_t first() const { return int64_t{threadIdx.x} * kSize; }
  __device__ bool has_first() const { return first() < width; }
  __device__ Access<kSize> at(int64_t column) const {
    return {Plain ? kSize : width - column, Plain || aligned};
  }

  template <class Visit>
  __device__ void each_later(Visit visit) const {
    if (Plain) return;
    const int64_t step = int64_t{blockDim.x} * kSize;
    for (int64_t column = first() + step; column < width; column += step) visit(column);
  }

  // Calls `visit(data, column)` for each, where `load(column)` gives the data that is not `held`.
  template <class Data, class Load, class Visit>
  __device__ void each(const Data& held, Load load, Visit visit) const {
    if (has_first()) visit(held, first());
    each_later([&](int64_t column) { visit(load(column), column); });
  }

  template <class P>
  __device__ Pack<P, kSize> load_or(const void* row, int64_t column, P value) const {
    if (row != nullptr) return at(column).load(static_cast<const P*>(row) + column);
    Pack<P, kSize> pack;
    DLOP_UNROLL
    for (int i = 0; i < kSize; ++i) pack.set(i, value);
    return pack;
  }

  int64_t width;
  bool aligned;
};

template <class T, class P, bool Plain>
struct Forward {
  using W = Wide<T>;
  static constexpr int kSize = kPackSize<T>;

  __device__ void operator()() const {
    for (int64_t row = blockIdx.x; row < job.rows.count; row += gridDim.x) normalize(row);
  }

  __device__ void normalize(int64_t row) const {
    const int64_t start = row * columns.width;
    const auto load = [&](int64_t column) {
      Pack<T> x = columns.at(column).load(static_cast<const T*>(job.x) + start + column);
      if (job.other == nullptr) return x;
      const Pack<T> other = columns.at(column).load(static_cast<const T*>(job.other) + start + column);
      DLOP_UNROLL
      for (int i = 0; i < kSize; ++i) x.set(i, T(W(x[i]) + W(other[i])));
      return x;
    };
    const Pack<T> held = columns.has_first() ? load(columns.first()) : Pack<T>{};

    W total[1] = {};
    if (job.centred) {
      columns.each(held, load, [&](const Pack<T>& x, int64_t /*column*/) {
        DLOP_UNROLL
        for (int i = 0; i < kSize; ++i) total[0] += W(x[i]);
      });
      sum_block(total);
    }
    const W mean = total[0] / count;

    W squares[1] = {};
    columns.each(held, load, [&](const Pack<T>& x, int64_t column) {
      DLOP_UNROLL
      for (int i = 0; i < kSize; ++i) {
        const W centred = i < columns.at(column).count ? W(x[i]) - mean : 0;
        squares[0] += centred * centred;
      }
    });
    sum_block(squares);
    const W scale = 1 / sqrt(squares[0] / count + eps);

    columns.each(held, load, [&](const Pack<T>& x, int64_t column) {
      const Pack<P, kSize> weight = columns.load_or(job.weight, column, P(1.0F));
      const Pack<P, kSize> bias = columns.load_or(job.bias, column, P(-0.0F));
      Pack<T> y;
      DLOP_UNROLL
      for (int i = 0; i < kSize; ++i) y.set(i, T((W(x[i]) - mean) * scale * W(weight[i]) + W(bias[i])));
      if (job.sum != nullptr) columns.at(column).store(x, static_cast<T*>(job.sum) + start + column);
      columns.at(column).store(y, static_cast<T*>(job.y) + start + column);
    });
    if (threadIdx.x != 0) return;
    W* statistics = static_cast<W*>(job.statistics) + row * (job.centred ? 2 : 1);
    if (job.centred) *statistics++ = mean;
    *statistics = scale;
  }

  Norm job;
  Columns<T, Plain> columns;
  W count;
  W eps;
};

// A block's rows make one slice of the parameters' gradients.
template <class T, class P, bool Plain>
struct Backward {
  using W = Wide<T>;
  static constexpr int kSize = kPackSize<T>;

  struct Data {
    Pack<T> x;
    Pack<T> grad_y;
    Pack<P, kSize> weight;
  };

  struct Totals {
    Pack<W, kSize> weight;
    Pack<W, kSize> bias;
  };

  __device__ void operator()() const {
    if (partial != nullptr) columns.each_later([&](int64_t column) { save({}, column); });
    Totals totals{};
    for (int64_t row = blockIdx.x; row < job.rows.count; row += gridDim.x) differentiate(row, totals);
    if (partial != nullptr && columns.has_first()) save(totals, columns.first());
  }

  __device__ W* slice() const { return partial + int64_t{blockIdx.x} * 2 * columns.width; }

  __device__ void save(const Totals& totals, int64_t column) const {
    columns.at(column).store(totals.weight, slice() + column);
    columns.at(column).store(totals.bias, slice() + columns.width + column);
  }

  __device__ void differentiate(int64_t row, Totals& totals) const {
    const int64_t start = row * columns.width;
    const auto read = [&](const void* tensor, int64_t column) {
      return columns.at(column).load(static_cast<const T*>(tensor) + start + column);
    };
    const auto load = [&](int64_t column) {
      return Data{read(job.x, column), read(job.grad_y, column),
                  columns.load_or(job.weight, column, P(1.0F))};
    };
    const Data held = columns.has_first() ? load(columns.first()) : Data{};
    const W* statistics = static_cast<const W*>(job.statistics) + row * (job.centred ? 2 : 1);
    const W mean = job.centred ? *statistics++ : 0;
    const W scale = *statistics;

    W sums[2] = {};
    const auto add = [&](const Data& data, int64_t column, Totals& to) {
      DLOP_UNROLL
      for (int i = 0; i < kSize; ++i) {
        const W grad = data.grad_y[i];
        const W normal = i < columns.at(column).count ? (W(data.x[i]) - mean) * scale : 0;
        to.weight.set(i, to.weight[i] + grad * normal);
        to.bias.set(i, to.bias[i] + grad);
        sums[0] += grad * W(data.weight[i]);
        sums[1] += grad * W(data.weight[i]) * normal;
      }
    };
    if (columns.has_first()) add(held, columns.first(), totals);
    columns.each_later([&](int64_t column) {
      Totals later{};
      if (partial != nullptr) {
        later = {columns.at(column).load(slice() + column),
                 columns.at(column).load(slice() + columns.width + column)};
      }
      add(load(column), column, later);
      if (partial != nullptr) save(later, column);
    });
    if (job.grad_x == nullptr) return;

    sum_block(sums);
    const W shift = job.centred ? sums[0] * share : 0;
    const W slope = sums[1] * share * scale;
    columns.each(held, load, [&](const Data& data, int64_t column) {
      Pack<T> grad_x = job.grad_extra != nullptr ? read(job.grad_extra, column) : Pack<T>{};
      DLOP_UNROLL
      for (int i = 0; i < kSize; ++i) {
        const W weighted = W(data.grad_y[i]) * W(data.weight[i]);
        grad_x.set(i, T((weighted - shift - (W(data.x[i]) - mean) * slope) * scale + W(grad_x[i])));
      }
      columns.at(column).store(grad_x, static_cast<T*>(job.grad_x) + start + column);
    });
  }

  NormBackward job;
  Columns<T, Plain> columns;
  W share;     // 1 / width
  W* partial;  // null if neither parameter's gradient is wanted
};

// Plain rows get a kernel of their own, which needs far fewer registers.
template <template <class, class, bool> class Kernel, class T, class P, class Job, class... Rest>
void launch_rows(OpResource& res, int64_t blocks, const Job& job, bool aligned, Rest... rest) {
  const int64_t width = job.rows.width;
  aligned = aligned && width % kPackSize<T> == 0;
  if (aligned && width <= kMostThreads * kPackSize<T>) {
    return launch_blocks(res, blocks, threads_for<T>(width), Kernel<T, P, true>{job, {width, true}, rest...});
  }
  launch_blocks(res, blocks, threads_for<T>(width), Kernel<T, P, false>{job, {width, aligned}, rest...});
}

template <class T, class P>
void launch_forward(OpResource& res, const Norm& job) {
  launch_rows<Forward, T, P>(res, std::min<int64_t>(job.rows.count, INT32_MAX), job,
                             are_aligned(job.x, job.other, job.weight, job.bias, job.sum, job.y),
                             Wide<T>(std::max<int64_t>(job.rows.width, 1)), Wide<T>(job.eps));
}

template <class T, class P>
void launch_backward(OpResource& res, const NormBackward& job) {
  const int64_t width = job.rows.width;
  const int threads = threads_for<T>(width);
  const bool sums = job.grad_weight != nullptr || job.grad_bias != nullptr;
  // As many blocks as run at once, but with a few rows each, so that their totals are less than their rows.
  const int64_t slices = std::clamp<int64_t>(divide_up(job.rows.count, sums ? 4 : 1), 1,
                                             int64_t{multiprocessors(res)} * (kMostThreads / threads));
  Wide<T>* partial = sums ? res.workspace<Wide<T>>(slices * 2 * width) : nullptr;
  launch_rows<Backward, T, P>(res, slices, job,
                              are_aligned(job.x, job.grad_y, job.weight, job.grad_extra, job.grad_x),
                              1 / Wide<T>(width), partial);
  if (sums) sum_slices(res, job.parameters, partial, slices, width, true, job.grad_weight, job.grad_bias);
}

}  // namespace

void norm(OpResource& res, const Norm& job) {
  dispatch_norm(job, [&](auto x, auto weight) { launch_forward<decltype(x), decltype(weight)>(res, job); });
}

void norm_backward(OpResource& res, const NormBackward& job) {
  dispatch_norm(job, [&](auto x, auto weight) { launch_backward<decltype(x), decltype(weight)>(res, job); });
}

}  // namespace standard::cuda
