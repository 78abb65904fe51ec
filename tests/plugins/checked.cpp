// Sound ops that are awkward to check: `dlop check` must find nothing here.
#include <dlop/plugin/philox.h>

#include <algorithm>
#include <cmath>
#include <dlop/plugin.hpp>
#include <numeric>

using namespace dlop;

void rms_norm(Input x, Input w, double eps, Output y, Output scale) {
  dispatch_float(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const int64_t n = w.numel();
    for (int64_t row = 0; row < scale.numel(); ++row) {
      const T* in = x.data<T>() + row * n;
      Wide<T> sum = 0;
      for (int64_t i = 0; i < n; ++i) sum += in[i] * in[i];
      const float by = scale.data<float>()[row] = 1 / std::sqrt(sum / n + eps);
      for (int64_t i = 0; i < n; ++i) y.data<T>()[row * n + i] = T(in[i] * by * w.data<T>()[i]);
    }
  });
}

void rms_norm_backward(OpResource& res, Input grad_y, Input x, Input w, Input scale, OptionalOutput grad_x,
                       OptionalOutput grad_w) {
  dispatch_float(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const int64_t n = w.numel();
    auto* totals = res.workspace<Wide<T>>(n);
    std::fill_n(totals, n, 0);
    for (int64_t row = 0; row < scale.numel(); ++row) {
      const T* in = x.data<T>() + row * n;
      const T* g = grad_y.data<T>() + row * n;
      const float by = scale.data<float>()[row];
      Wide<T> dot = 0;
      for (int64_t i = 0; i < n; ++i) dot += g[i] * w.data<T>()[i] * in[i];
      for (int64_t i = 0; i < n; ++i) {
        totals[i] += g[i] * in[i] * by;
        if (grad_x)
          grad_x->data<T>()[row * n + i] = T(by * (g[i] * w.data<T>()[i] - in[i] * by * by * dot / n));
      }
    }
    for (int64_t i = 0; grad_w && i < n; ++i) grad_w->data<T>()[i] = T(totals[i]);
  });
}

void softmax(Input x, Output y) {
  const int64_t n = x.size(-1);
  for (int64_t at = 0; at < x.numel(); at += n) {
    const float* in = x.data<float>() + at;
    float* out = y.data<float>() + at;
    const float top = *std::max_element(in, in + n);
    float sum = 0;
    for (int64_t i = 0; i < n; ++i) sum += out[i] = std::exp(in[i] - top);
    for (int64_t i = 0; i < n; ++i) out[i] /= sum;
  }
}

void softmax_backward(Input grad_y, Input y, Output grad_x) {
  const int64_t n = y.size(-1);
  for (int64_t at = 0; at < y.numel(); at += n) {
    const float* g = grad_y.data<float>() + at;
    const float* out = y.data<float>() + at;
    const float dot = std::inner_product(g, g + n, out, 0.0f);
    for (int64_t i = 0; i < n; ++i) grad_x.data<float>()[at + i] = out[i] * (g[i] - dot);
  }
}

// It trusts its indices.
void embedding(Input w, Input index, Output y) {
  const int64_t d = w.size(1);
  for (int64_t i = 0; i < index.numel(); ++i) {
    std::copy_n(w.data<float>() + index.data<int64_t>()[i] * d, d, y.data<float>() + i * d);
  }
}

void embedding_backward(Input grad_y, Input /*w*/, Input index, RowSparseOutput grad_w) {
  const auto rows = grad_w.allocate(index.numel(), index.dtype());
  std::copy_n(index.data<int64_t>(), index.numel(), rows.indices().data<int64_t>());
  std::copy_n(grad_y.data<float>(), grad_y.numel(), rows.values().data<float>());
}

template <double (*Function)(double)>
void map(Input x, Output y) {
  std::transform(x.data<double>(), x.data<double>() + x.numel(), y.data<double>(), Function);
}

double logarithm(double x) {
  if (x <= 0) fail(DLOP_FAILED, "x is %g", x);
  return std::log(x);
}

void log_backward(Input grad_y, Input x, Output grad_x) {
  for (int64_t i = 0; i < x.numel(); ++i)
    grad_x.data<double>()[i] = grad_y.data<double>()[i] / x.data<double>()[i];
}

// A dense tensor as [outer, size, inner] around an axis.
struct Around {
  int64_t outer = 1, size = 1, inner = 1;
  Around(const Tensor& x, int64_t axis) {
    if (axis < 0) axis += x.rank();
    for (int dim = 0; dim < x.rank(); ++dim) (dim < axis ? outer : dim == axis ? size : inner) *= x.size(dim);
  }
};

// It has a kink wherever two elements are equal.
void largest(Input x, int64_t axis, Output y, Output index) {
  const Around at(x, axis);
  for (int64_t i = 0; i < y.numel(); ++i) {
    const int64_t first = i / at.inner * at.size * at.inner + i % at.inner;
    int64_t best = first;
    for (int64_t k = 1; k < at.size; ++k) {
      if (x.data<bf16>()[first + k * at.inner] > x.data<bf16>()[best]) best = first + k * at.inner;
    }
    y.data<bf16>()[i] = x.data<bf16>()[best];
    index.data<int64_t>()[i] = best;
  }
}

void largest_backward(Input grad_y, Input index, Input /*x*/, Output grad_x) {
  std::fill_n(grad_x.data<bf16>(), grad_x.numel(), bf16(0));
  for (int64_t i = 0; i < index.numel(); ++i)
    grad_x.data<bf16>()[index.data<int64_t>()[i]] = grad_y.data<bf16>()[i];
}

template <class Parts, class Whole, class Move>
void for_each_part(const Parts& parts, const Whole& whole, int64_t axis, Move move) {
  const Around all(whole, axis);
  int64_t start = 0;
  for (const auto& part : parts) {
    const int64_t run = Around(part, axis).size * all.inner;
    for (int64_t i = 0; i < all.outer; ++i) {
      move(part.template data<float>() + i * run,
           whole.template data<float>() + i * all.size * all.inner + start, run);
    }
    start += run;
  }
}

void concat(Variadic<Input> xs, int64_t axis, Output y) {
  for_each_part(xs, y, axis, [](auto* part, auto* whole, int64_t run) { std::copy_n(part, run, whole); });
}

void concat_backward(Input grad_y, Variadic<Input> /*xs*/, int64_t axis, Variadic<Output> grad_xs) {
  for_each_part(grad_xs, grad_y, axis,
                [](auto* part, auto* whole, int64_t run) { std::copy_n(whole, run, part); });
}

// One draw for each entry, and not for each element.
void drop_rows(OpResource& res, Input x, Output y) {
  for (int64_t i = 0; i < y.numel(); ++i) {
    y.data<float>()[i] =
        dlop_random_uniform(res.random(), i / y.size(-1), 0) < 0.5f ? 0 : 2 * x.data<float>()[i];
  }
}

// Each of the next three fails outside its domain.
void ranks(Input edges, Input order, Output y) {
  const float* first = edges.data<float>();
  if (!std::is_sorted(first, first + edges.numel())) fail(DLOP_FAILED, "the edges are not sorted");
  for (int64_t i = 0; i < y.numel(); ++i) y.data<float>()[order.data<int32_t>()[i]] = first[i];
}

void divide(Input a, Input b, Output y) {
  for (int64_t i = 0; i < y.numel(); ++i)
    y.data<int8_t>()[i] = static_cast<int8_t>(a.data<int8_t>()[i] / b.data<int8_t>()[i]);
}

void lengths(Input offsets, Input x, Output y) {
  const auto* at = offsets.data<int64_t>();
  if (at[0] != 0 || at[y.numel()] != x.numel()) fail(DLOP_FAILED, "the offsets do not cover x");
  for (int64_t i = 0; i < y.numel(); ++i) y.data<int64_t>()[i] = at[i + 1] - at[i];
}

void blocks(Input /*q*/, Input /*k*/, int64_t /*size*/, Ints /*window*/, double /*p*/, Str /*mode*/,
            Output y) {
  std::fill_n(y.data<float>(), y.numel(), 0);
}

// It takes time as the square of N.
void pairs(Input x, Output y) {
  for (int64_t i = 0; i < y.numel(); ++i) {
    const float* all = x.data<float>();
    y.data<int64_t>()[i] = std::count_if(all, all + x.numel(), [&](float other) { return other < all[i]; });
  }
}

// Its slices must be whole blocks of 4, and never empty.
void affine(Input x, Input w, OptionalInput bias, Output y) {
  const int64_t k = w.size(1);
  for (int64_t i = 0; i < y.numel(); ++i) {
    const bf16* row = x.data<bf16>() + i / w.size(0) * k;
    const float start = bias ? float(bias->data<bf16>()[i % w.size(0)]) : 0;
    y.data<bf16>()[i] = bf16(std::inner_product(row, row + k, w.data<bf16>() + i % w.size(0) * k, start));
  }
}

DLOP_LIBRARY(checked, lib) {
  lib.def(
         "rms_norm(x: T[..., N], w: T[N], eps: float = 1e-5) -> (y: T[..., N] reuses x, scale: saved "
         "f32[...])"
         " where T: f32 | f64 | f16 | bf16, N >= 1")
      .compute<rms_norm>()
      .backward("rms_norm_backward");
  lib.def(
         "rms_norm_backward(grad_y: T[..., N], x: T[..., N], w: T[N], scale: f32[...])"
         " -> (grad_x: T[..., N]?, grad_w: summed T[N]?)")
      .compute<rms_norm_backward>();
  lib.def("softmax(x: f32[..., N]) -> (y: f32[..., N] reuses x)")
      .compute<softmax>()
      .backward("softmax_backward");
  lib.def("softmax_backward(grad_y: f32[..., N], y: f32[..., N]) -> (grad_x: f32[..., N])")
      .compute<softmax_backward>();
  lib.def("embedding(w: f32[V, D], index: i64[...]) -> (y: f32[..., D])")
      .compute<embedding>()
      .domain("0 <= index < V")
      .backward("embedding_backward");
  lib.def(
         "embedding_backward(grad_y: f32[*S, D], w: f32[V, D], index: i64[*S]) -> (grad_w: row_sparse f32[V, "
         "D])")
      .compute<embedding_backward>();
  lib.def("log(x: f64[...]) -> (y: f64[...])")
      .compute<map<logarithm>>()
      .domain("x > 0")
      .backward("log_backward");
  lib.def("log_backward(grad_y: f64[...], x: f64[...]) -> (grad_x: f64[...])").compute<log_backward>();
  lib.def("round(x: f64[...]) -> (y: f64[...])")
      .compute<map<std::round>>()
      .waive("wrong-gradient")
      .backward("straight_through");
  lib.def("straight_through(grad_y: f64[...]) -> (grad_x: f64[...] views grad_y)");
  lib.def(
         "largest(x: bf16[*A, K @ axis, *B], axis: int = -1) -> (y: bf16[*A, *B], index: saved i64[*A, *B]) "
         "where K >= 1")
      .compute<largest>()
      .backward("largest_backward");
  lib.def("largest_backward(grad_y: bf16[*R], index: i64[*R], x: bf16[*S]) -> (grad_x: bf16[*S])")
      .compute<largest_backward>();
  lib.def("concat(xs: f32[*A, each N @ axis, *B]+, axis: int = 0) -> (y: f32[*A, sum(N), *B])")
      .compute<concat>()
      .backward("concat_backward");
  lib.def(
         "concat_backward(grad_y: f32[*A, sum(N), *B], xs: f32[*A, each N @ axis, *B]+, axis: int) -> "
         "(grad_xs: f32[*A, N, *B]+)")
      .compute<concat_backward>();
  lib.def("drop_rows(x: f32[..., N]) -> (y: f32[..., N])")
      .compute<drop_rows>()
      .draws(1)
      .backward("drop_rows_backward");
  lib.def("drop_rows_backward(grad_y: f32[..., N]) -> (grad_x: f32[..., N])").compute<drop_rows>().draws(1);
  lib.def("ranks(edges: f32[N], order: i32[N]) -> (y: f32[N])")
      .compute<ranks>()
      .domain("sorted(edges), distinct(order)")
      .domain("0 <= order < N");
  lib.def("divide(a: i8[N], b: i8[N]) -> (y: i8[N])").compute<divide>().domain("b != 0");
  lib.def("lengths(offsets: i64[B], x: f32[N]) -> (y: i64[B - 1])")
      .compute<lengths>()
      .sample("offsets: [3] = [0, 2, 5], x: [5]")
      .sample("offsets: i64[2] = [0, 0], N = 0");
  lib.def(
         "blocks(q: f32[H, D], k: f32[G, 2 * D, _], size: int, window: int[], p: float, mode: str)"
         " -> (y: f32[H / G, D / size - window[2]]) where H % G == 0, D % 64 == 0, D == 16 * size, G >= 3,"
         " len(window) == 3, 1 <= window[2], 10 < p < 10.5, mode: \"a\" | \"b\"")
      .compute<blocks>();
  lib.def("pairs(x: f32[N]) -> (y: i64[N])").compute<pairs>();
  lib.def(
         "affine(x: bf16[*B, K], w: bf16[N, K], bias: bf16[N]?) -> (y: bf16[*B, N])"
         " where K % 4 == 0, K >= 4, shard N, shard K once bias")
      .compute<affine>();
}
