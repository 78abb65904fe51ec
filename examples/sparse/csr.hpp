// The loops over CSR matrices. Columns may be unsorted or repeated.
#pragma once

#include <algorithm>
#include <cstring>
#include <dlop/plugin.hpp>
#include <numeric>

// I and T are const in a matrix that is only read.
template <class I, class T>
struct Csr {
  int64_t rows, columns;
  I* indptr;
  I* indices;
  T* values;

  int64_t count() const { return indptr[rows]; }

  // The first row of one of `parts` runs of rows that hold about as many entries each.
  int64_t first_row(int64_t part, int64_t parts) const {
    if (part == parts) return rows;
    return std::lower_bound(indptr, indptr + rows, count() / parts * part) - indptr;
  }
};

template <class I, class T, class Tensor>
auto as_csr(const Tensor& a) {
  return Csr<std::remove_pointer_t<decltype(a.indptr().template data<I>())>,
             std::remove_pointer_t<decltype(a.values().template data<T>())>>{
      a.size(0), a.size(1), a.indptr().template data<I>(), a.indices().template data<I>(),
      a.values().template data<T>()};
}

// Room for the transpose of `a`.
template <class I, class T>
Csr<I, T> transposed_workspace(dlop::OpResource& res, dlop::CsrInput a) {
  return {a.size(1), a.size(0), res.workspace<I>(a.size(1) + 1), res.workspace<I>(a.count()),
          res.workspace<T>(a.count())};
}

// Runs `body(row)` for each row, where an entry costs about `cost` operations.
template <class Matrix, class Body>
void for_each_row(dlop::OpResource& res, const Matrix& a, int64_t cost, const Body& body) {
  const int64_t parts = std::clamp<int64_t>((a.count() + a.rows) * cost >> 15, 1, 256);
  res.parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    const int64_t first = a.first_row(begin, parts), last = a.first_row(end, parts);
    dlop::vectorized([&] {
      for (int64_t row = first; row < last; ++row) body(row);
    });
  });
}

// A stable counting sort by column, in which each run of rows has its own counters.
template <class I, class T>
void transpose(dlop::OpResource& res, const Csr<const I, const T>& a, const Csr<I, T>& y) {
  const int64_t parts = std::clamp<int64_t>(a.count() / (4 * a.columns + (1 << 14)), 1, 16);
  I* counters = parts == 1 ? y.indptr + 1 : res.workspace<I>(parts * a.columns);
  const auto for_each_part = [&](const auto& body) {
    res.parallel_for(parts, 1, [&](int64_t part, int64_t end) {
      for (; part < end; ++part) {
        body(counters + part * a.columns, a.first_row(part, parts), a.first_row(part + 1, parts));
      }
    });
  };

  for_each_part([a](I* counts, int64_t first, int64_t last) {
    std::fill_n(counts, a.columns, 0);
    for (int64_t i = a.indptr[first], end = a.indptr[last]; i < end; ++i) ++counts[a.indices[i]];
  });

  I total = 0;
  for (int64_t column = 0; column < a.columns; ++column) {
    for (int64_t part = 0; part < parts; ++part)
      total += std::exchange(counters[part * a.columns + column], total);
  }

  for_each_part([a, y](I* next, int64_t first, int64_t last) {
    constexpr int64_t kAhead = 16;
    const int64_t stop = a.indptr[last];
    for (int64_t row = first; row < last; ++row) {
      for (int64_t i = a.indptr[row], end = a.indptr[row + 1]; i < end; ++i) {
        const I later = next[a.indices[std::min(i + kAhead, stop - 1)]];
        __builtin_prefetch(y.indices + later, 1);
        __builtin_prefetch(y.values + later, 1);
        const I to = next[a.indices[i]]++;
        y.indices[to] = static_cast<I>(row);
        y.values[to] = a.values[i];
      }
    }
  });

  // The last run's counters have reached the end of each column.
  y.indptr[0] = 0;
  if (parts > 1) std::copy_n(counters + (parts - 1) * a.columns, a.columns, y.indptr + 1);
}

// Columns [from, n) of one row of a @ b, `Width` at a time so that the sums stay in registers.
template <int Width, class I, class T>
void multiply_row(const Csr<const I, const T>& a, int64_t row, const T* b, int64_t from, int64_t n, T* y) {
  constexpr int64_t kAhead = 8;
  const int64_t last = a.count() - 1;
  for (; from + Width <= n; from += Width) {
    T sums[Width] = {};
    for (int64_t i = a.indptr[row], end = a.indptr[row + 1]; i < end; ++i) {
      if constexpr (Width * sizeof(T) >= 32) {
        const T* later = b + a.indices[std::min(i + kAhead, last)] * n + from;
        for (int j = 0; j < Width; j += 64 / sizeof(T)) __builtin_prefetch(later + j);
        __builtin_prefetch(later + Width - 1);
      }
      const T* source = b + a.indices[i] * n + from;
      for (int j = 0; j < Width; ++j) sums[j] += a.values[i] * source[j];
    }
    std::copy_n(sums, Width, y + from);
  }
  if constexpr (Width > 1) {
    if (from < n) multiply_row<Width / 2>(a, row, b, from, n, y);
  }
}

// One row of a @ b for a vector b. Its last step reads on into the next rows and ignores what it finds there,
// which costs less than a mispredicted branch.
template <class I, class T>
T dot(const Csr<const I, const T>& a, int64_t row, const T* b) {
  using Lanes [[gnu::vector_size(32)]] = T;
  constexpr int kLanes = sizeof(Lanes) / sizeof(T);
  constexpr int64_t kAhead = 192;
  const int64_t end = a.indptr[row + 1], count = a.count();
  int64_t i = a.indptr[row];
  Lanes sums = {};
  for (; i < end && i + kLanes <= count; i += kLanes) {
    // Not the hint for data that is read once: on Intel's servers it keeps a matrix out of the large caches.
    const int64_t later = std::min(i + kAhead, count);
    __builtin_prefetch(a.indices + later);
    __builtin_prefetch(a.values + later);
    Lanes lane = {}, values = {}, factors = {};
    std::memcpy(&values, a.values + i, sizeof values);
    for (int j = 0; j < kLanes; ++j) lane[j] = j, factors[j] = b[a.indices[i + j]];
    sums += lane < static_cast<T>(end - i) ? values * factors : Lanes{};
  }
  T sum = 0;
  for (; i < end; ++i) sum += a.values[i] * b[a.indices[i]];
  for (int j = 0; j < kLanes / 2; ++j) sum += sums[j] + sums[j + kLanes / 2];
  return sum;
}

// y = a @ b, where b and y are dense and have n columns.
template <class I, class T>
void multiply(dlop::OpResource& res, const Csr<const I, const T>& a, const T* b, int64_t n, T* y) {
  if (n == 1) return for_each_row(res, a, 1, [=](int64_t row) { y[row] = dot(a, row, b); });
  for_each_row(res, a, n, [=](int64_t row) { multiply_row<256 / sizeof(T)>(a, row, b, 0, n, y + row * n); });
}

// The entries of left @ right^T that lie where `pattern` has its own. Both are dense and have n columns.
template <class I, class T>
void sample_product(dlop::OpResource& res, const Csr<const I, const T>& pattern, const T* left,
                    const T* right, int64_t n, T* values) {
  for_each_row(res, pattern, n, [=](int64_t row) {
    for (int64_t i = pattern.indptr[row]; i < pattern.indptr[row + 1]; ++i) {
      values[i] =
          std::transform_reduce(left + row * n, left + (row + 1) * n, right + pattern.indices[i] * n, T{0});
    }
  });
}
