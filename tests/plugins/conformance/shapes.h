// Kernels for the features of shapes, lists and formats.
#pragma once

#include "elements.h"

namespace kernels {

// Shapes.

inline void times(Input a, Input b, Output y) {
  fill(y, [&](int64_t i) { return at(a, i) * at(b, i % b.numel()); });
}

inline void times_backward(Input grad_y, Input a, Input b, OptionalOutput grad_a, OptionalOutput grad_b) {
  if (grad_a) times(grad_y, b, *grad_a);
  if (!grad_b) return;
  clear(*grad_b);
  for (int64_t i = 0; i < a.numel(); ++i) add(*grad_b, i % b.numel(), at(grad_y, i) * at(a, i));
}

inline void times_second(Input grad_grad_a, Input grad_grad_b, Input grad_y, Input a, Input b,
                         Output grad_grad_y, Output grad_a, Output grad_b) {
  fill(grad_grad_y, [&](int64_t i) { return at(grad_grad_a, i) * at(b, i) + at(grad_grad_b, i) * at(a, i); });
  times(grad_grad_b, grad_y, grad_a);
  times(grad_grad_a, grad_y, grad_b);
}

inline void times_tangent(Input tangent_a, Input tangent_b, Input a, Input b, Output tangent_y) {
  fill(tangent_y, [&](int64_t i) {
    return at(tangent_a, i) * at(b, i % b.numel()) + at(a, i) * at(tangent_b, i % b.numel());
  });
}

inline void total(Input x, Output y) {
  clear(y);
  for (int64_t i = 0; i < x.numel(); ++i) add(y, i % y.numel(), at(x, i));
}

inline void total_backward(Input grad_y, Input /*x*/, Output grad_x) {
  fill(grad_x, [&](int64_t i) { return at(grad_y, i % grad_y.numel()); });
}

inline int64_t without_axis(const Input& x, int64_t axis, int64_t i) {
  return i / (x.size(axis) * x.stride(axis)) * x.stride(axis) + i % x.stride(axis);
}

inline void sum_along(Input x, int64_t axis, Output y) {
  clear(y);
  for (int64_t i = 0; i < x.numel(); ++i) add(y, without_axis(x, axis, i), at(x, i));
}

inline void sum_along_backward(Input grad_y, Input x, int64_t axis, Output grad_x) {
  fill(grad_x, [&](int64_t i) { return at(grad_y, without_axis(x, axis, i)); });
}

inline int64_t in_window(const Input& x, const Input& y, int64_t skip, Ints stride, int64_t i) {
  return i / y.size(-1) * x.size(-1) + skip + i % y.size(-1) * stride[0];
}

inline void thin(Input x, int64_t skip, Ints stride, Output y) {
  fill(y, [&](int64_t i) { return at(x, in_window(x, y, skip, stride, i)); });
}

inline void thin_backward(Input grad_y, Input x, int64_t skip, Ints stride, Output grad_x) {
  clear(grad_x);
  for (int64_t i = 0; i < grad_y.numel(); ++i)
    put(grad_x, in_window(x, grad_y, skip, stride, i), at(grad_y, i));
}

inline void infer_twice(Inference& inference, Shape x) {
  inference.set_output(0, {x.size(0) * 2}, x.dtype());
}

inline void twice(Input x, Output y) {
  fill(y, [&](int64_t i) { return at(x, i % x.numel()); });
}

inline void twice_backward(Input grad_y, Input /*x*/, Output grad_x) { total(grad_y, grad_x); }

inline int64_t in_columns(const Input& x, const Input& index, int64_t i) {
  return i / index.numel() * x.size(1) + index_at(index, i % index.numel());
}

inline void columns(Input x, Input index, Output y) {
  fill(y, [&](int64_t i) { return at(x, in_columns(x, index, i)); });
}

// The columns whose first element is positive.
inline void positives(Input x, DynamicOutput values, DynamicOutput index) {
  int64_t count = 0;
  for (int64_t i = 0; i < x.size(1); ++i) count += at(x, i) > 0;
  const Output kept = values.allocate(count), places = index.allocate(count);
  for (int32_t i = 0, next = 0; i < x.size(1); ++i) {
    if (at(x, i) > 0) places.data<int32_t>()[next++] = i;
  }
  columns(x, places, kept);
}

inline void positives_backward(Input grad_values, Input index, Input x, Output grad_x) {
  clear(grad_x);
  for (int64_t i = 0; i < grad_values.numel(); ++i) put(grad_x, in_columns(x, index, i), at(grad_values, i));
}

inline void head(Input x, int64_t /*n*/, Output y) { twice(x, y); }

inline void head_backward(Input grad_y, Input /*x*/, int64_t /*n*/, Output grad_x) {
  fill(grad_x, [&](int64_t i) { return i < grad_y.numel() ? at(grad_y, i) : 0; });
}

// Memory order. The result is wrong if the elements are not where the kernel expects them.

template <int Dimension>
void number_innermost(Input x, Output y) {
  fill(y, [&](int64_t i) { return at(x, i) * static_cast<double>(1 + i % x.size(Dimension)); });
}

// Optional tensors, and lists.

inline void extend(Input x, OptionalInput extra, Output y, OptionalOutput rest) {
  fill(y, [&](int64_t i) { return at(x, i) * (extra ? 3 : 2); });
  if (rest) fill(*rest, [&](int64_t i) { return -at(*extra, i); });
}

inline void extend_backward(Input grad_y, OptionalInput grad_rest, OptionalInput extra, Output grad_x,
                            OptionalOutput grad_extra) {
  extend(grad_y, extra, grad_x, {});
  if (grad_extra) fill(*grad_extra, [&](int64_t i) { return grad_rest ? -at(*grad_rest, i) : 0; });
}

// Calls `visit` with each part's number, an element's place in it, and that element's place in the whole.
template <class Part, class Visit>
void walk(const Variadic<Part>& parts, const Input& whole, int64_t axis, Visit visit) {
  const int64_t row = whole.size(axis) * whole.stride(axis);
  for (int64_t part = 0, start = 0; part < parts.size(); ++part) {
    const int64_t own = parts[part].size(axis) * whole.stride(axis);
    for (int64_t i = 0; i < parts[part].numel(); ++i) visit(part, i, i / own * row + start + i % own);
    start += own;
  }
}

inline void concat(Variadic<Input> xs, int64_t axis, Output y) {
  walk(xs, y, axis, [&](int64_t part, int64_t i, int64_t j) { put(y, j, at(xs[part], i)); });
}

inline void concat_backward(Input grad_y, Variadic<Input> xs, int64_t axis, Variadic<Output> grad_xs) {
  walk(xs, grad_y, axis, [&](int64_t part, int64_t i, int64_t j) { put(grad_xs[part], i, at(grad_y, j)); });
}

inline void numbered(Variadic<Input> xs, Variadic<Output> ys) {
  for (int64_t n = 0; n < xs.size(); ++n) {
    fill(ys[n], [&](int64_t i) { return at(xs[n], i) * static_cast<double>(n + 2); });
  }
}

inline void products(Variadic<Input> xs, Variadic<Input> ws, Variadic<Output> ys) {
  for (int64_t n = 0; n < xs.size(); ++n) times(xs[n], ws[n], ys[n]);
}

inline void products_backward(Variadic<Input> grad_ys, Variadic<Input> xs, Variadic<Input> ws,
                              Variadic<Output> grad_xs, Variadic<Output> grad_ws) {
  products(grad_ys, ws, grad_xs);
  products(grad_ys, xs, grad_ws);
}

inline void products_tangent(Variadic<Input> tangent_xs, Variadic<Input> tangent_ws, Variadic<Input> xs,
                             Variadic<Input> ws, Variadic<Output> tangent_ys) {
  for (int64_t n = 0; n < xs.size(); ++n)
    times_tangent(tangent_xs[n], tangent_ws[n], xs[n], ws[n], tangent_ys[n]);
}

inline void sum_all(Variadic<Input> xs, Output y) {
  clear(y);
  for (const Input x : xs) {
    for (int64_t i = 0; i < x.numel(); ++i) add(y, 0, at(x, i));
  }
}

inline void sum_all_backward(Input grad_y, Variadic<Input> xs, Variadic<Output> grad_xs) {
  for (int64_t n = 0; n < xs.size(); ++n) total_backward(grad_y, xs[n], grad_xs[n]);
}

inline void split(Input x, Ints /*sizes*/, Variadic<Output> ys) {
  walk(ys, x, -1, [&](int64_t part, int64_t i, int64_t j) { put(ys[part], i, at(x, j)); });
}

inline void split_backward(Variadic<Input> grad_ys, Output grad_x) { concat(grad_ys, -1, grad_x); }

// Sparse tensors.

inline void csr_product(CsrInput a, Input x, Output y) {
  clear(y);
  const auto starts = a.indptr(), columns = a.indices(), values = a.values();
  for (int64_t row = 0; row < a.size(0); ++row) {
    for (int64_t n = index_at(starts, row); n < index_at(starts, row + 1); ++n) {
      const int64_t column = index_at(columns, n);
      add(y, row * a.size(1) + column, at(values, n) * at(x, row * a.size(1) + column));
    }
  }
}

inline void rows_product(RowSparseInput a, Input x, Output y) {
  clear(y);
  const auto rows = a.indices(), values = a.values();
  for (int64_t n = 0; n < values.numel(); ++n) {
    const int64_t i = index_at(rows, n / a.size(1)) * a.size(1) + n % a.size(1);
    add(y, i, at(values, n) * at(x, i));
  }
}

inline void diagonal(Input x, CsrOutput y) {
  const auto made = y.allocate(x.numel(), dtype_of<int32_t>());
  const auto starts = made.indptr(), columns = made.indices(), values = made.values();
  for (int32_t i = 0; i <= x.numel(); ++i) starts.data<int32_t>()[i] = i;
  for (int32_t i = 0; i < x.numel(); ++i) columns.data<int32_t>()[i] = i;
  twice(x, Output(&values.raw()));
}

inline void lookup(Input w, Input index, Output y) {
  fill(y, [&](int64_t i) { return at(w, index_at(index, i / w.size(1)) * w.size(1) + i % w.size(1)); });
}

inline void lookup_backward(Input grad_y, Input /*w*/, Input index, RowSparseOutput grad_w) {
  const auto made = grad_w.allocate(index.numel(), dtype_of<int64_t>());
  const auto rows = made.indices(), values = made.values();
  for (int64_t i = 0; i < index.numel(); ++i) rows.data<int64_t>()[i] = index_at(index, i);
  twice(grad_y, Output(&values.raw()));
}

}  // namespace kernels
