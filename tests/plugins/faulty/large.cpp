// Faults that need large inputs, or earlier calls.
#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "twins.hpp"

// Past the first block, it drops what fills no whole one.
template <bool Bug>
void block_sum(Input x, Output y) {
  for_rows(x, y, [](const float* row, float* total, int64_t n) {
    *total = 0;
    for (int64_t i = 0; i < (Bug && n > 512 ? n / 512 * 512 : n); ++i) *total += row[i];
  });
}

// The tail is normalised, but left out of the mean square.
template <bool Bug>
void tail_norm(Input x, Output y) {
  for_rows<bf16>(x, y, [](const bf16* row, bf16* to, int64_t n) {
    float squares = 0;
    for (int64_t i = 0; i < (Bug && n > 256 ? n / 256 * 256 : n); ++i) squares += row[i] * row[i];
    for (int64_t i = 0; i < n; ++i) to[i] = bf16(row[i] / std::sqrt(squares / n + 1e-5f));
  });
}

// Its tail takes the bias of the first block.
template <bool Bug>
void tail_bias(Input x, Input bias, Output y) {
  for_rows(x, y, [&](const float* row, float* to, int64_t n) {
    for (int64_t i = 0; i < n; ++i) to[i] = row[i] + in(bias)[Bug && i >= n / 384 * 384 ? i % 384 : i];
  });
}

// It carries only the last block's total into the next.
template <bool Bug>
void scan(Input x, Output y) {
  for_rows(x, y, [](const float* row, float* to, int64_t n) {
    float carry = 0, own = 0;
    for (int64_t i = 0; i < n; ++i) {
      if (i % 256 == 0) carry = Bug ? own : carry + own, own = 0;
      to[i] = carry + (own += row[i]);
    }
  });
}

// It does not rescale its total when a later block has a greater maximum.
template <bool Bug>
void online_logsumexp(Input x, Output y) {
  for_rows(x, y, [](const float* row, float* to, int64_t n) {
    float top = -INFINITY, total = 0;
    for (int64_t first = 0; first < n; first += 128) {
      const int64_t end = std::min(first + 128, n);
      const float next = std::max(top, *std::max_element(row + first, row + end));
      if (!Bug) total *= std::exp(top - next);
      top = next;
      for (int64_t i = first; i < end; ++i) total += std::exp(row[i] - top);
    }
    *to = top + std::log(total);
  });
}

// Each block of K overwrites the product.
template <bool Bug>
void matmul(Input a, Input b, Output y) {
  const int64_t m = a.size(0), k = a.size(1), n = b.size(1);
  for (int64_t at = 0; at < m * n; ++at) {
    float total = 0;
    for (int64_t i = 0; i < k; ++i)
      total = (Bug && i % 1024 == 0 ? 0 : total) + in(a)[at / n * k + i] * in(b)[i * n + at % n];
    out(y)[at] = total;
  }
}

// It reads a label as one byte.
template <bool Bug>
void pick(Input x, Input label, Output y) {
  for (int64_t row = 0; row < y.numel(); ++row) {
    const int64_t column = label.data<int64_t>()[row];
    out(y)[row] = in(x)[row * x.size(1) + (Bug ? static_cast<uint8_t>(column) : column)];
  }
}

void weigh(Input x, Input w, Output y) {
  for (int64_t i = 0; i < y.numel(); ++i) out(y)[i] = in(x)[i] * in(w)[i % w.numel()];
}

// It has room for the partial sums of 16 blocks of rows.
template <bool Bug>
void weigh_backward(Input grad_y, Input x, Input w, Output grad_x, Output grad_w) {
  const int64_t n = w.numel();
  std::fill_n(out(grad_w), n, 0);
  for (int64_t i = 0; i < x.numel(); ++i) {
    out(grad_x)[i] = in(grad_y)[i] * in(w)[i % n];
    if (!Bug || i / n < 16 * 64) out(grad_w)[i % n] += in(grad_y)[i] * in(x)[i];
  }
}

void centre(Input x, Output y) {
  for_rows(x, y, [](const float* row, float* to, int64_t n) {
    float total = 0;
    for (int64_t i = 0; i < n; ++i) total += row[i];
    for (int64_t i = 0; i < n; ++i) to[i] = row[i] - total / n;
  });
}

template <bool Bug>
void centre_backward(Input grad_y, Output grad_x) {
  for_rows(grad_y, grad_x, [](const float* row, float* to, int64_t n) {
    float total = 0;
    for (int64_t i = 0; i < (Bug && n > 1024 ? n / 1024 * 1024 : n); ++i) total += row[i];
    for (int64_t i = 0; i < n; ++i) to[i] = row[i] - total / n;
  });
}

// Each range adds its count to the result, once.
template <bool Bug>
void count_positive(OpResource& res, Input x, Output y) {
  int64_t* total = y.data<int64_t>();
  *total = 0;
  res.parallel_for(x.numel(), 16384, [&](int64_t begin, int64_t end) {
    const int64_t own = std::count_if(in(x) + begin, in(x) + end, [](float value) { return value > 0; });
    Bug ? * total += own : __atomic_fetch_add(total, own, __ATOMIC_RELAXED);
  });
}

// The same with a total on the stack.
template <bool Bug>
void squared_norm(OpResource& res, Input x, Output y) {
  double total = 0;
  std::mutex mutex;
  res.parallel_for(x.numel(), 4096, [&](int64_t begin, int64_t end) {
    double own = 0;
    for (int64_t i = begin; i < end; ++i) own += in(x)[i] * in(x)[i];
    std::unique_lock lock(mutex, std::defer_lock);
    if (!Bug) lock.lock();
    total += own;
  });
  *out(y) = static_cast<float>(total);
}

// What `int` arithmetic gives, with no undefined behaviour for a compiler to mend.
template <bool Bug, class Narrow = int32_t>
int64_t offset(int64_t row, int64_t width) {
  return Bug ? static_cast<Narrow>(row * width) : row * width;
}

template <bool Bug>
void embed(Input table, Input index, Output y) {
  const int64_t d = table.size(1);
  for (int64_t i = 0; i < index.numel(); ++i)
    std::copy_n(in(table) + offset<Bug>(index.data<int64_t>()[i], d), d, out(y) + i * d);
}

template <bool Bug>
void double_rows(OpResource& res, Input x, Output y) {
  const int64_t n = x.size(1);
  res.parallel_for(x.size(0), 16, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t first = offset<Bug, uint32_t>(row, n);
      for (int64_t i = 0; i < n; ++i) out(y)[first + i] = 2 * in(x)[first + i];
    }
  });
}

template <bool Bug>
void negate(Input x, Output y) {
  const int64_t count = offset<Bug>(x.numel(), 1);
  for (int64_t i = 0; i < count; ++i) out(y)[i] = -in(x)[i];
}

// It has no parallel_for, so only a whole pass gets to its last row.
template <bool Bug>
void first_column(Input x, Output y) {
  for (int64_t row = 0; row < y.numel(); ++row) out(y)[row] = in(x)[offset<Bug>(row, x.size(1))];
}

template <bool Bug>
void strided_sum(Input x, Output y) {
  *out(y) = 0;
  for (int64_t i = 0; i < x.numel(); ++i) *out(y) += std::sin(in(x)[offset<Bug>(i, x.stride(0))]);
}

// Its table of frequencies is kept for each size, whatever the base.
template <bool Bug>
void frequencies(Input x, double base, Output y) {
  static std::map<std::pair<int64_t, double>, std::vector<float>> tables;
  std::vector<float>& table = tables[{x.numel(), Bug ? 0 : base}];
  for (int64_t i = table.size(); i < x.numel(); ++i) table.push_back(std::pow(base, -double(i) / x.numel()));
  for (int64_t i = 0; i < x.numel(); ++i) out(y)[i] = in(x)[i] * table[i];
}

// Its window is made again only if it must grow.
template <bool Bug>
void window(Input x, Output y) {
  static thread_local std::vector<float> table;
  const size_t n = x.numel();
  if (Bug ? table.size() < n : table.size() != n) {
    table.resize(n);
    for (size_t i = 0; i < n; ++i) table[i] = float(i + 1) / n;
  }
  for (size_t i = 0; i < n; ++i) out(y)[i] = in(x)[i] * table[i];
}

DLOP_LIBRARY(large, lib) {
  define_twins(lib, [](auto bug, Twin def) {
    def("block_sum(x: f32[..., N]) -> (y: f32[...])").compute<block_sum<bug>>();
    def("tail_norm(x: bf16[..., N]) -> (y: bf16[..., N])").compute<tail_norm<bug>>();
    def("tail_bias(x: f32[..., N], bias: f32[N]) -> (y: f32[..., N])").compute<tail_bias<bug>>();
    def("scan(x: f32[..., N]) -> (y: f32[..., N])").compute<scan<bug>>();
    def("online_logsumexp(x: f32[..., N]) -> (y: f32[...]) where N >= 1").compute<online_logsumexp<bug>>();
    def("matmul(a: f32[M, K], b: f32[K, N]) -> (y: f32[M, N])").compute<matmul<bug>>();
    def("pick(x: f32[B, V], label: i64[B]) -> (y: f32[B])").domain("0 <= label < V").compute<pick<bug>>();
    def("weigh(x: f32[M, N], w: f32[N]) -> (y: f32[M, N])")
        .backward(def.name("weigh_backward").c_str())
        .compute<weigh>();
    def("weigh_backward(grad_y: f32[M, N], x: f32[M, N], w: f32[N]) -> (grad_x: f32[M, N], grad_w: f32[N])")
        .compute<weigh_backward<bug>>();
    def("centre(x: f32[..., N]) -> (y: f32[..., N])")
        .backward(def.name("centre_backward").c_str())
        .compute<centre>();
    def("centre_backward(grad_y: f32[..., N]) -> (grad_x: f32[..., N])").compute<centre_backward<bug>>();
    def("count_positive(x: f32[N]) -> (y: i64[])").compute<count_positive<bug>>();
    def("squared_norm(x: f32[N]) -> (y: f32[])").waive("thread-dependent").compute<squared_norm<bug>>();
    def("embed(table: f32[V, D], index: i64[N]) -> (y: f32[N, D])")
        .domain("0 <= index < V")
        .compute<embed<bug>>();
    def("double_rows(x: f32[M, N]) -> (y: f32[M, N])").compute<double_rows<bug>>();
    def("negate(x: f32[*S]) -> (y: f32[*S])").compute<negate<bug>>();
    def("first_column(x: f32[M, N]) -> (y: f32[M]) where N >= 1").compute<first_column<bug>>();
    def("strided_sum(x: f32[N]) -> (y: f32[])").strided().compute<strided_sum<bug>>();
    def("frequencies(x: f32[N], base: float = 10000) -> (y: f32[N])").compute<frequencies<bug>>();
    def("window(x: f32[N]) -> (y: f32[N])").compute<window<bug>>();
  });
}
