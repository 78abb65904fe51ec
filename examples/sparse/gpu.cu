// A thread computes one element of a result, and neighbouring threads take neighbouring columns.
#include "csr.hpp"
#include "gpu.hpp"
#include "sorting.cuh"

namespace gpu {

template <class I>
Sorted sort_indices(OpResource& res, const I* indices, int64_t count, int64_t limit) {
  return sort(res, count, limit, [=] __device__(int64_t i) { return int64_t{indices[i]}; });
}

template <class I, class T>
void transpose_into(OpResource& res, Csr<const I, const T> a, int64_t count, Csr<I, T> y) {
  const Sorted by_column = sort_indices(res, a.indices, count, a.columns);
  dlop::launch(res, a.columns + 1, [=] __device__(int64_t column) {
    y.indptr[column] = static_cast<I>(count_below(by_column.keys, count, column));
  });
  dlop::launch(res, count, [=] __device__(int64_t i) {
    const int64_t entry = by_column.places[i];
    y.indices[i] = static_cast<I>(count_below(a.indptr, a.rows + 1, entry + 1) - 1);
    y.values[i] = a.values[entry];
  });
}

template <class I, class T>
void multiply_into(OpResource& res, Csr<const I, const T> a, const T* b, int64_t n, T* y) {
  dlop::launch(res, a.rows * n, [=] __device__(int64_t at) {
    const int64_t row = at / n, column = at % n;
    T sum = 0;
    for (int64_t i = a.indptr[row]; i < a.indptr[row + 1]; ++i)
      sum += a.values[i] * b[a.indices[i] * n + column];
    y[at] = sum;
  });
}

template <class I, class T>
void sample_into(OpResource& res, Csr<const I, const T> pattern, int64_t count, const T* left, const T* right,
                 int64_t n, T* values) {
  dlop::launch(res, count, [=] __device__(int64_t i) {
    const int64_t row = count_below(pattern.indptr, pattern.rows + 1, i + 1) - 1;
    T sum = 0;
    for (int64_t j = 0; j < n; ++j) sum += left[row * n + j] * right[pattern.indices[i] * n + j];
    values[i] = sum;
  });
}

// Column `j` of the rows of `values` whose index is `key`, added up in their order.
template <class T>
__device__ T sum_rows(const Sorted& sorted, int64_t key, const T* values, int64_t width, int64_t j) {
  T sum = 0;
  for (int64_t i = count_below(sorted.keys, sorted.count, key); i < sorted.count && sorted.keys[i] == key;
       ++i) {
    sum += values[sorted.places[i] * width + j];
  }
  return sum;
}

template <class I, class T>
void transpose_rows(OpResource& res, RowSparseInput a, dlop::RowSparseOutput y) {
  const int64_t rows = a.size(0), count = a.count(), width = count ? a.size(1) : 0;
  const T* values = a.values().data<T>();
  const Selected used = select(res, width, [=] __device__(int64_t j) {
    for (int64_t i = 0; i < count; ++i) {
      if (values[i * width + j] != 0) return true;
    }
    return false;
  });
  const auto result = y.allocate(used.count, a.index_dtype());
  I* columns = result.indices().template data<I>();
  T* out = result.values().template data<T>();
  const Sorted by_row = sort_indices(res, a.indices().data<I>(), count, rows);
  dlop::launch(res, used.count * rows, [=] __device__(int64_t at) {
    const int64_t column = used.places[at / rows];
    if (at % rows == 0) columns[at / rows] = static_cast<I>(column);
    out[at] = sum_rows(by_row, at % rows, values, width, column);
  });
}

template <class I, class T>
void update_rows(OpResource& res, dlop::Mutable w, RowSparseInput grad, T lr) {
  const int64_t width = w.size(1);
  const T* values = grad.values().data<T>();
  T* weights = w.data<T>();
  const Sorted by_row = sort_indices(res, grad.indices().data<I>(), grad.count(), w.size(0));
  dlop::launch(res, by_row.count * width, [=] __device__(int64_t at) {
    const int64_t first = at / width, j = at % width, row = by_row.keys[first];
    if (!by_row.starts_run(first)) return;
    for (int64_t i = first; i < by_row.count && by_row.keys[i] == row; ++i) {
      weights[row * width + j] -= lr * values[by_row.places[i] * width + j];
    }
  });
}

template <class I, class T>
void gather_rows(OpResource& res, Input grad_y, Input index, int64_t rows, dlop::RowSparseOutput grad_w) {
  const int64_t count = index.size(0), width = grad_y.size(1);
  const I* ids = index.data<I>();
  const Selected bad = select(res, count, [=] __device__(int64_t i) { return ids[i] < 0 || ids[i] >= rows; });
  if (bad.count > 0) {
    const int64_t position = res.read_back(bad.places);
    refuse_index(rows, res.read_back(ids + position), position);
  }

  const Sorted by_row = sort_indices(res, ids, count, rows);
  const Selected starts = select(res, count, [=] __device__(int64_t i) { return by_row.starts_run(i); });
  const auto result = grad_w.allocate(starts.count, index.dtype());
  I* indices = result.indices().template data<I>();
  T* values = result.values().template data<T>();
  const T* grads = grad_y.data<T>();
  dlop::launch(res, starts.count,
               [=] __device__(int64_t i) { indices[i] = static_cast<I>(by_row.keys[starts.places[i]]); });
  dlop::launch(res, starts.count * width, [=] __device__(int64_t at) {
    values[at] = sum_rows(by_row, indices[at / width], grads, width, at % width);
  });
}

void transpose(OpResource& res, CsrInput a, dlop::CsrOutput y) {
  dispatch(a.index_dtype(), a.dtype(), [&](auto i, auto t) {
    using I = decltype(i);
    using T = decltype(t);
    transpose_into<I, T>(res, as_csr<I, T>(a), a.count(),
                         as_csr<I, T>(y.allocate(a.count(), a.index_dtype())));
  });
}

void transpose(OpResource& res, RowSparseInput a, dlop::RowSparseOutput y) {
  dispatch(a.index_dtype(), a.dtype(),
           [&](auto i, auto t) { transpose_rows<decltype(i), decltype(t)>(res, a, y); });
}

void multiply(OpResource& res, CsrInput a, Input b, Output y) {
  dispatch(a.index_dtype(), a.dtype(), [&](auto i, auto t) {
    using T = decltype(t);
    multiply_into<decltype(i), T>(res, as_csr<decltype(i), T>(a), b.data<T>(), b.size(1), y.data<T>());
  });
}

void multiply_transposed(OpResource& res, CsrInput a, Input b, Output y) {
  dispatch(a.index_dtype(), a.dtype(), [&](auto i, auto t) {
    using I = decltype(i);
    using T = decltype(t);
    const Csr<I, T> at = transposed_workspace<I, T>(res, a);
    transpose_into<I, T>(res, as_csr<I, T>(a), a.count(), at);
    multiply_into<I, T>(res, {at.rows, at.columns, at.indptr, at.indices, at.values}, b.data<T>(), b.size(1),
                        y.data<T>());
  });
}

void sample_product(OpResource& res, CsrInput pattern, Input left, Input right, const Output& values) {
  dispatch(pattern.index_dtype(), pattern.dtype(), [&](auto i, auto t) {
    using T = decltype(t);
    sample_into<decltype(i), T>(res, as_csr<decltype(i), T>(pattern), pattern.count(), left.data<T>(),
                                right.data<T>(), right.size(1), values.data<T>());
  });
}

void sgd_update(OpResource& res, dlop::Mutable w, RowSparseInput grad, double lr) {
  dispatch(grad.index_dtype(), w.dtype(),
           [&](auto i, auto t) { update_rows<decltype(i)>(res, w, grad, decltype(t)(lr)); });
}

void embedding_grad(OpResource& res, Input grad_y, Input index, int64_t rows, dlop::RowSparseOutput grad_w) {
  dispatch(index.dtype(), grad_y.dtype(),
           [&](auto i, auto t) { gather_rows<decltype(i), decltype(t)>(res, grad_y, index, rows, grad_w); });
}

}  // namespace gpu
