// The loops over row-sparse matrices. Rows may be unsorted or repeated.
#pragma once

#include <algorithm>
#include <dlop/plugin.hpp>
#include <numeric>

#include "gpu.hpp"

// The result stores a row for each column of `a` that holds something other than zero.
template <class I, class T>
void transpose(dlop::OpResource& res, dlop::RowSparseInput a, dlop::RowSparseOutput y) {
  const int64_t rows = a.size(0), width = a.count() ? a.size(1) : 0;
  const I* indices = a.indices().data<I>();
  const T* values = a.values().data<T>();

  bool* used = res.workspace<bool>(width);
  std::fill_n(used, width, false);
  for (int64_t i = 0; i < a.count(); ++i) {
    for (int64_t j = 0; j < width; ++j) used[j] |= values[i * width + j] != 0;
  }

  const auto result = y.allocate(std::count(used, used + width, true), a.index_dtype());
  I* columns = result.indices().template data<I>();
  T* out = result.values().template data<T>();
  for (int64_t j = 0, next = 0; j < width; ++j) {
    if (used[j]) columns[next++] = static_cast<I>(j);
  }
  res.parallel_for(result.count(), 1 + (1 << 15) / (rows + 1), [&](int64_t begin, int64_t end) {
    std::fill(out + begin * rows, out + end * rows, 0);
    for (int64_t i = 0; i < a.count(); ++i) {
      for (int64_t k = begin; k < end; ++k) out[k * rows + indices[i]] += values[i * width + columns[k]];
    }
  });
}

// Each thread owns a range of w's rows, so a repeated row is updated in order, and never by two at once.
template <class I, class T>
void sgd_update(dlop::OpResource& res, dlop::Mutable w, dlop::RowSparseInput grad, T lr) {
  const int64_t width = w.size(1), count = grad.count();
  const I* indices = grad.indices().data<I>();
  const T* values = grad.values().data<T>();
  T* weights = w.data<T>();
  const int64_t threads = std::clamp<int64_t>(count * width >> 16, 1, 16);
  res.parallel_for(w.size(0), std::max<int64_t>(w.size(0) / threads, 1), [=](int64_t begin, int64_t end) {
    for (int64_t i = 0; i < count; ++i) {
      if (indices[i] < begin || indices[i] >= end) continue;
      for (int64_t j = 0; j < width; ++j) weights[indices[i] * width + j] -= lr * values[i * width + j];
    }
  });
}

// The result's rows are sorted, and none is repeated.
template <class I, class T>
void embedding_grad(dlop::OpResource& res, dlop::Input grad_y, dlop::Input index, int64_t rows,
                    dlop::RowSparseOutput grad_w) {
  const int64_t count = index.size(0), width = grad_y.size(1);
  const I* ids = index.data<I>();
  const I* bad = std::find_if(ids, ids + count, [&](I id) { return id < 0 || id >= rows; });
  if (bad != ids + count) refuse_index(rows, *bad, bad - ids);

  int64_t* order = res.workspace<int64_t>(count);
  std::iota(order, order + count, int64_t{0});
  std::sort(order, order + count,
            [&](int64_t a, int64_t b) { return std::pair(ids[a], a) < std::pair(ids[b], b); });
  const auto starts_row = [&](int64_t i) { return i == 0 || ids[order[i]] != ids[order[i - 1]]; };
  int64_t distinct = 0;
  for (int64_t i = 0; i < count; ++i) distinct += starts_row(i);

  const auto result = grad_w.allocate(distinct, index.dtype());
  I* indices = result.indices().template data<I>();
  T* values = result.values().template data<T>();
  const T* grads = grad_y.data<T>();
  std::fill_n(values, distinct * width, 0);
  for (int64_t i = 0, row = -1; i < count; ++i) {
    row += starts_row(i);
    indices[row] = ids[order[i]];
    for (int64_t j = 0; j < width; ++j) values[row * width + j] += grads[order[i] * width + j];
  }
}
