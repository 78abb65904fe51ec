// An op for each feature of the signature language. tests/support/conformance has their references.
#include <cmath>
#include <complex>
#include <dlop/plugin.hpp>
#include <mutex>
#include <set>

using namespace dlop;

namespace {

double at(const Input& x, int64_t i) {
  double value = 0;
  dispatch_float(x.dtype(), [&](auto zero) { value = Wide<decltype(zero)>(x.data<decltype(zero)>()[i]); });
  return value;
}

void put(const Output& y, int64_t i, double value) {
  dispatch_float(y.dtype(), [&](auto zero) {
    using T = decltype(zero);
    y.data<T>()[i] = T(static_cast<Wide<T>>(value));
  });
}

void add(const Output& y, int64_t i, double value) { put(y, i, at(y, i) + value); }

int64_t index_at(const Input& x, int64_t i) {
  return x.dtype() == dtype_of<int32_t>() ? x.data<int32_t>()[i] : x.data<int64_t>()[i];
}

template <class Formula>
void fill(const Output& y, Formula formula) {
  for (int64_t i = 0; i < y.numel(); ++i) put(y, i, formula(i));
}

void clear(const Output& y) {
  fill(y, [](int64_t) { return 0; });
}

// Shapes.

void times(Input a, Input b, Output y) {
  fill(y, [&](int64_t i) { return at(a, i) * at(b, i % b.numel()); });
}

void times_backward(Input grad_y, Input a, Input b, OptionalOutput grad_a, OptionalOutput grad_b) {
  if (grad_a) times(grad_y, b, *grad_a);
  if (!grad_b) return;
  clear(*grad_b);
  for (int64_t i = 0; i < a.numel(); ++i) add(*grad_b, i % b.numel(), at(grad_y, i) * at(a, i));
}

void times_second(Input grad_grad_a, Input grad_grad_b, Input grad_y, Input a, Input b, Output grad_grad_y,
                  Output grad_a, Output grad_b) {
  fill(grad_grad_y, [&](int64_t i) { return at(grad_grad_a, i) * at(b, i) + at(grad_grad_b, i) * at(a, i); });
  times(grad_grad_b, grad_y, grad_a);
  times(grad_grad_a, grad_y, grad_b);
}

void total(Input x, Output y) {
  clear(y);
  for (int64_t i = 0; i < x.numel(); ++i) add(y, i % y.numel(), at(x, i));
}

void total_backward(Input grad_y, Input /*x*/, Output grad_x) {
  fill(grad_x, [&](int64_t i) { return at(grad_y, i % grad_y.numel()); });
}

int64_t without_axis(const Input& x, int64_t axis, int64_t i) {
  return i / (x.size(axis) * x.stride(axis)) * x.stride(axis) + i % x.stride(axis);
}

void sum_along(Input x, int64_t axis, Output y) {
  clear(y);
  for (int64_t i = 0; i < x.numel(); ++i) add(y, without_axis(x, axis, i), at(x, i));
}

void sum_along_backward(Input grad_y, Input x, int64_t axis, Output grad_x) {
  fill(grad_x, [&](int64_t i) { return at(grad_y, without_axis(x, axis, i)); });
}

int64_t in_window(const Input& x, const Input& y, int64_t skip, Ints stride, int64_t i) {
  return i / y.size(-1) * x.size(-1) + skip + i % y.size(-1) * stride[0];
}

void thin(Input x, int64_t skip, Ints stride, Output y) {
  fill(y, [&](int64_t i) { return at(x, in_window(x, y, skip, stride, i)); });
}

void thin_backward(Input grad_y, Input x, int64_t skip, Ints stride, Output grad_x) {
  clear(grad_x);
  for (int64_t i = 0; i < grad_y.numel(); ++i)
    put(grad_x, in_window(x, grad_y, skip, stride, i), at(grad_y, i));
}

void infer_twice(Inference& inference, Shape x) { inference.set_output(0, {x.size(0) * 2}, x.dtype()); }

void twice(Input x, Output y) {
  fill(y, [&](int64_t i) { return at(x, i % x.numel()); });
}

void twice_backward(Input grad_y, Input /*x*/, Output grad_x) { total(grad_y, grad_x); }

void positives(Input x, DynamicOutput values, DynamicOutput index) {
  int64_t count = 0;
  for (int64_t i = 0; i < x.numel(); ++i) count += at(x, i) > 0;
  const Output kept = values.allocate(count), places = index.allocate(count);
  for (int64_t i = 0, next = 0; i < x.numel(); ++i) {
    if (at(x, i) <= 0) continue;
    put(kept, next, at(x, i));
    places.data<int32_t>()[next++] = static_cast<int32_t>(i);
  }
}

void positives_backward(Input grad_values, Input index, Input /*x*/, Output grad_x) {
  clear(grad_x);
  for (int64_t i = 0; i < index.numel(); ++i) put(grad_x, index_at(index, i), at(grad_values, i));
}

// Optional tensors, and lists.

void extend(Input x, OptionalInput extra, Output y, OptionalOutput rest) {
  fill(y, [&](int64_t i) { return at(x, i) * (extra ? 3 : 2); });
  if (rest) fill(*rest, [&](int64_t i) { return -at(*extra, i); });
}

void extend_backward(Input grad_y, OptionalInput grad_rest, OptionalInput extra, Output grad_x,
                     OptionalOutput grad_extra) {
  extend(grad_y, extra, grad_x, {});
  if (grad_extra) fill(*grad_extra, [&](int64_t i) { return grad_rest ? -at(*grad_rest, i) : 0; });
}

// Calls `visit` with each part's number, an element's place in it, and that element's place in the whole.
template <class Visit>
void walk(const Variadic<Input>& parts, const Input& whole, int64_t axis, Visit visit) {
  const int64_t row = whole.size(axis) * whole.stride(axis);
  for (int64_t part = 0, start = 0; part < parts.size(); ++part) {
    const int64_t own = parts[part].size(axis) * whole.stride(axis);
    for (int64_t i = 0; i < parts[part].numel(); ++i) visit(part, i, i / own * row + start + i % own);
    start += own;
  }
}

void concat(Variadic<Input> xs, int64_t axis, Output y) {
  walk(xs, y, axis, [&](int64_t part, int64_t i, int64_t j) { put(y, j, at(xs[part], i)); });
}

void concat_backward(Input grad_y, Variadic<Input> xs, int64_t axis, Variadic<Output> grad_xs) {
  walk(xs, grad_y, axis, [&](int64_t part, int64_t i, int64_t j) { put(grad_xs[part], i, at(grad_y, j)); });
}

void numbered(Variadic<Input> xs, Variadic<Output> ys) {
  for (int64_t n = 0; n < xs.size(); ++n) {
    fill(ys[n], [&](int64_t i) { return at(xs[n], i) * static_cast<double>(n + 2); });
  }
}

// Sparse tensors.

void csr_product(CsrInput a, Input x, Output y) {
  clear(y);
  const auto starts = a.indptr(), columns = a.indices(), values = a.values();
  for (int64_t row = 0; row < a.size(0); ++row) {
    for (int64_t n = index_at(starts, row); n < index_at(starts, row + 1); ++n) {
      const int64_t column = index_at(columns, n);
      add(y, row * a.size(1) + column, at(values, n) * at(x, row * a.size(1) + column));
    }
  }
}

void rows_product(RowSparseInput a, Input x, Output y) {
  clear(y);
  const auto rows = a.indices(), values = a.values();
  for (int64_t n = 0; n < values.numel(); ++n) {
    const int64_t i = index_at(rows, n / a.size(1)) * a.size(1) + n % a.size(1);
    add(y, i, at(values, n) * at(x, i));
  }
}

void diagonal(Input x, CsrOutput y) {
  const auto made = y.allocate(x.numel(), dtype_of<int32_t>());
  const auto starts = made.indptr(), columns = made.indices(), values = made.values();
  for (int32_t i = 0; i <= x.numel(); ++i) starts.data<int32_t>()[i] = i;
  for (int32_t i = 0; i < x.numel(); ++i) columns.data<int32_t>()[i] = i;
  twice(x, Output(&values.raw()));
}

void lookup(Input w, Input index, Output y) {
  fill(y, [&](int64_t i) { return at(w, index_at(index, i / w.size(1)) * w.size(1) + i % w.size(1)); });
}

void lookup_backward(Input grad_y, Input /*w*/, Input index, RowSparseOutput grad_w) {
  const auto made = grad_w.allocate(index.numel(), dtype_of<int64_t>());
  const auto rows = made.indices(), values = made.values();
  for (int64_t i = 0; i < index.numel(); ++i) rows.data<int64_t>()[i] = index_at(index, i);
  twice(grad_y, Output(&values.raw()));
}

// Writes and effects.

void accumulate(Mutable sum, Input x) {
  for (int64_t i = 0; i < x.numel(); ++i) add(sum, i, at(x, i));
}

void remember(Mutable state, Input x, Output y) {
  times(state, x, y);
  accumulate(state, x);
}

void negate(Input x, Output y) {
  fill(y, [&](int64_t i) { return -at(x, i); });
}

std::mutex seen_mutex;
std::set<double> seen;

void observe(Input x) {
  const std::scoped_lock lock(seen_mutex);
  for (int64_t i = 0; i < x.numel(); ++i) seen.insert(at(x, i));
}

void observed(Output count) {
  const std::scoped_lock lock(seen_mutex);
  *count.data<int32_t>() = static_cast<int32_t>(seen.size());
  seen.clear();
}

void noisy(OpResource& res, Input x, Output y) {
  fill(y, [&](int64_t i) { return at(x, i) * (1 + res.random().uniform(i)); });
}

// Dtypes and attributes.

void cast(Input x, DType /*to*/, Output y) { twice(x, y); }

void cast_backward(Input grad_y, Input /*x*/, DType /*to*/, Output grad_x) { twice(grad_y, grad_x); }

void ramp(Ints /*shape*/, Output y) {
  fill(y, [](int64_t i) { return static_cast<double>(i); });
}

void masked(Input x, Input keep, Output y) {
  for (int64_t i = 0; i < y.numel(); ++i)
    y.data<int32_t>()[i] = keep.data<bool>()[i] ? x.data<int32_t>()[i] : -1;
}

using Complex = std::complex<float>;

void rotate(Input a, Input b, Output y) {
  for (int64_t i = 0; i < y.numel(); ++i) y.data<Complex>()[i] = a.data<Complex>()[i] * b.data<Complex>()[i];
}

void rotate_backward(Input grad_y, Input a, Input b, Output grad_a, Output grad_b) {
  for (int64_t i = 0; i < a.numel(); ++i) {
    grad_a.data<Complex>()[i] = grad_y.data<Complex>()[i] * std::conj(b.data<Complex>()[i]);
    grad_b.data<Complex>()[i] = grad_y.data<Complex>()[i] * std::conj(a.data<Complex>()[i]);
  }
}

void tuned(Input x, int64_t count, double gain, bool flip, Str mode, Ints ints, Floats floats, Bools bools,
           Strs words, double bias, Output y) {
  double factor = static_cast<double>(count + ints[0] - ints[1]) * gain + floats[0] / floats[1] + bias;
  factor +=
      (mode == "up" ? 1 : 0) + (bools[0] ? 0.5 : 0) + (bools[1] ? 0.25 : 0) + (words[1] == "b" ? 0.125 : 0);
  fill(y, [&](int64_t i) { return at(x, i) * (flip ? -factor : factor); });
}

void linear(Input x, Input w, OptionalInput bias, Output y) {
  const int64_t n = w.size(0), k = w.size(1);
  fill(y, [&](int64_t i) {
    double sum = bias ? at(*bias, i % n) : 0;
    for (int64_t j = 0; j < k; ++j) sum += at(x, i / n * k + j) * at(w, i % n * k + j);
    return sum;
  });
}

void linear_backward(Input grad_y, Input x, Input w, Output grad_x, Output grad_w, OptionalOutput grad_bias) {
  const int64_t n = w.size(0), k = w.size(1);
  clear(grad_x);
  clear(grad_w);
  for (int64_t i = 0; i < grad_y.numel(); ++i) {
    for (int64_t j = 0; j < k; ++j) {
      add(grad_x, i / n * k + j, at(grad_y, i) * at(w, i % n * k + j));
      add(grad_w, i % n * k + j, at(grad_y, i) * at(x, i / n * k + j));
    }
  }
  if (grad_bias) total(grad_y, *grad_bias);
}

// Gradients.

void sine(Input x, Output y, Output slope) {
  fill(y, [&](int64_t i) { return std::sin(at(x, i)); });
  fill(slope, [&](int64_t i) { return std::cos(at(x, i)); });
}

}  // namespace

DLOP_LIBRARY(conformance, lib) {
  lib.def("times(a: T[...], b: T[...]) -> (y: T[...]) where T: f32 | bf16")
      .compute<times>()
      .backward("times_backward");
  lib.def("times_backward(grad_y: T[...], a: T[...], b: T[...]) -> (grad_a: T[...]?, grad_b: T[...]?)")
      .compute<times_backward>()
      .backward("times_second");
  lib.def(
         "times_second(grad_grad_a: T[...], grad_grad_b: T[...], grad_y: T[...], a: T[...], b: T[...])"
         " -> (grad_grad_y: T[...], grad_a: T[...], grad_b: T[...])")
      .compute<times_second>();
  lib.def("weigh(a: T[..., *S], b: T[*S]) -> (y: T[..., *S])").compute<times>().backward("weigh_backward");
  lib.def(
         "weigh_backward(grad_y: T[..., *S], a: T[..., *S], b: T[*S])"
         " -> (grad_a: T[..., *S]?, grad_b: summed T[*S]?)")
      .compute<times_backward>();
  lib.def("total(x: T[..., N]) -> (y: summed T[N])").compute<total>().backward("total_backward");
  lib.def("total_backward(grad_y: T[N], x: T[..., N]) -> (grad_x: T[..., N])").compute<total_backward>();
  lib.def("sum_along(x: T[*A, K @ axis, *B], axis: int) -> (y: T[*A, *B]) where len(A) >= 0")
      .compute<sum_along>()
      .backward("sum_along_backward");
  lib.def(
         "sum_along_backward(grad_y: T[*A, *B], x: T[*A, K @ axis, *B], axis: int) -> (grad_x: T[*A, K, *B])")
      .compute<sum_along_backward>();
  lib.def(
         "thin(x: T[..., N], skip: int, stride: int[])"
         " -> (y: T[..., min(N, (N - skip - 1) / max(stride[0], 1) + 1)])"
         " where 0 <= skip < N, N % 2 == 0, stride[0] != 0, len(stride) > 0")
      .compute<thin>()
      .backward("thin_backward");
  lib.def("thin_backward(grad_y: T[..., _], x: T[..., N], skip: int, stride: int[]) -> (grad_x: T[..., N])")
      .compute<thin_backward>();
  lib.def("twice(x: T[N]) -> (y: ?[?])").compute<twice>().infer<infer_twice>().backward("twice_backward");
  lib.def("twice_backward(grad_y: T[2 * N], x: T[N]) -> (grad_x: T[N])").compute<twice_backward>();
  lib.def("positives(x: T[N]) -> (values: T[n <= N], index: i32[n])")
      .compute<positives>()
      .backward("positives_backward");
  lib.def("positives_backward(grad_values: T[M], index: i32[M], x: T[N]) -> (grad_x: T[N])")
      .compute<positives_backward>();

  lib.def("extend(x: T[N], extra: T[M]?) -> (y: T[N], rest: T[M]?)")
      .compute<extend>()
      .backward("extend_backward");
  lib.def(
         "extend_backward(grad_y: T[N], grad_rest: T[M]?, extra: T[M]?) -> (grad_x: T[N], grad_extra: T[M]?)")
      .compute<extend_backward>();
  lib.def("concat(xs: T[*A, each N @ axis, *B]+, axis: int = 0) -> (y: T[*A, sum(N), *B])")
      .compute<concat>()
      .backward("concat_backward");
  lib.def(
         "concat_backward(grad_y: T[*A, sum(N), *B], xs: T[*A, each N @ axis, *B]+, axis: int)"
         " -> (grad_xs: T[*A, N, *B]+)")
      .compute<concat_backward>();
  lib.def("numbered(xs: T[..., each N]+) -> (ys: T[..., N]+)")
      .compute<numbered>()
      .backward("numbered_backward");
  lib.def("numbered_backward(grad_ys: T[..., each N]+) -> (grad_xs: T[..., N]+)").compute<numbered>();

  lib.def("mask(a: csr T[M, N], x: T[M, N]) -> (y: T[M, N])")
      .compute<csr_product>()
      .backward("mask_backward");
  lib.def("mask(a: row_sparse T[M, N], x: T[M, N]) -> (y: T[M, N])")
      .compute<rows_product>()
      .backward("mask_backward");
  lib.def("mask_backward(a: csr T[M, N], grad_y: T[M, N]) -> (grad_x: T[M, N])").compute<csr_product>();
  lib.def("mask_backward(a: row_sparse T[M, N], grad_y: T[M, N]) -> (grad_x: T[M, N])")
      .compute<rows_product>();
  lib.def("either(a: csr T[M, N], x: T[M, N]) -> (y: T[M, N])")
      .compute<csr_product>()
      .backward("either_backward");
  lib.def("either(a: T[M, N], x: T[M, N]) -> (y: T[M, N])").compute<times>().backward("either_backward");
  lib.def("either_backward(a: csr T[M, N], grad_y: T[M, N]) -> (grad_x: T[M, N])").compute<csr_product>();
  lib.def("either_backward(a: T[M, N], grad_y: T[M, N]) -> (grad_x: T[M, N])").compute<times>();
  lib.def("diagonal(x: T[N]) -> (y: csr T[N, N])").compute<diagonal>();
  lib.def("lookup(w: T[V, D], index: i32[N]) -> (y: T[N, D])").compute<lookup>().backward("lookup_backward");
  lib.def("lookup_backward(grad_y: T[N, D], w: T[V, D], index: i32[N]) -> (grad_w: row_sparse T[V, D])")
      .compute<lookup_backward>();

  lib.def("accumulate(sum: mut T[..., N], x: T[..., N]) -> ()").compute<accumulate>();
  lib.def("remember(state: mut T[N], x: T[N]) -> (y: T[N])")
      .compute<remember>()
      .backward("remember_backward");
  lib.def("remember_backward(grad_y: T[N], state: T[N]) -> (grad_x: T[N])").compute<times>();
  lib.def("negate(x: T[...]) -> (y: T[...] reuses x)").compute<negate>().backward("negate_backward");
  lib.def("negate_backward(grad_y: T[...]) -> (grad_x: T[...] reuses grad_y)").compute<negate>();
  lib.def("flatten(x: T[*S]) -> (y: T[prod(S)] views x)").backward("flatten_backward");
  lib.def("flatten_backward(grad_y: T[prod(S)], x: T[*S]) -> (grad_x: T[*S] views grad_y)");
  lib.def("observe(x: f32[...]) -> ()").compute<observe>();
  lib.def("observed() -> (count: i32[])").compute<observed>();
  lib.def("noisy(x: T[...]) -> (y: T[...])").compute<noisy>().draws(1).backward("noisy_backward");
  lib.def("noisy_backward(grad_y: T[...]) -> (grad_x: T[...])").compute<noisy>().draws(1);

  lib.def("cast(x: T[...], to: dtype = f32) -> (y: to[...]) where to: f16 | f32")
      .compute<cast>()
      .backward("cast_backward");
  lib.def("cast_backward(grad_y: to[...], x: T[...], to: dtype) -> (grad_x: T[...])")
      .compute<cast_backward>();
  lib.def("ramp(shape: int[]) -> (y: f32[*shape])").compute<ramp>();
  lib.def("masked(x: i32[...], keep: B[...]) -> (y: i32[...]) where B: bool").compute<masked>();
  lib.def("rotate(a: c64[...], b: c64[...]) -> (y: c64[...])").compute<rotate>().backward("rotate_backward");
  lib.def(
         "rotate_backward(grad_y: c64[...], a: c64[...], b: c64[...]) -> (grad_a: c64[...], grad_b: "
         "c64[...])")
      .compute<rotate_backward>();
#define SETTINGS                                                                                  \
  "count: int, gain: float, flip: bool, mode: str, ints: int[], floats: float[], bools: bool[], " \
  "words: str[], bias: float = 0.25"
  lib.def("tuned(x: T[...], " SETTINGS ") -> (y: T[...]) where mode: \"up\" | \"down\", 0 <= gain <= 1")
      .compute<tuned>()
      .backward("tuned_backward");
  lib.def("tuned_backward(grad_y: T[...], " SETTINGS ") -> (grad_x: T[...])").compute<tuned>();
  lib.def(
         "linear(x: T[..., K], w: T[N, K], bias: T[N]?) -> (y: T[..., N])"
         " where T: f32 | bf16, autocast T, shard N, shard K once bias")
      .compute<linear>()
      .backward("linear_backward");
  lib.def(
         "linear_backward(grad_y: T[..., N], x: T[..., K], w: T[N, K])"
         " -> (grad_x: T[..., K], grad_w: summed T[N, K], grad_bias: summed T[N]?)"
         " where shard N, shard K once grad_bias")
      .compute<linear_backward>();

  lib.def("opaque(x: T[...]) -> (y: T[...])").compute<negate>();
  lib.def("scale(x: T[...], w: T[...]) -> (y: T[...])").compute<times>().backward("scale_backward");
  lib.def("scale_backward(grad_y: T[...], w: T[...]) -> (grad_x: T[...])").compute<times>();
  lib.def("sine(x: T[...]) -> (y: T[...], slope: saved T[...])").compute<sine>().backward("sine_backward");
  lib.def("sine_backward(grad_y: T[...], slope: T[...]) -> (grad_x: T[...])")
      .compute<times>()
      .backward("sine_second");
  lib.def(
         "sine_second(grad_grad_x: T[...], grad_y: T[...], slope: T[...])"
         " -> (grad_grad_y: T[...]?, grad_slope: T[...]?)")
      .compute<times_backward>();
}
