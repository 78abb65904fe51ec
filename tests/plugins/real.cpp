// Ops with what real ones need: several lists, optional and changing attributes, memory orders, writes with
// gradients, gradients that are made early, and tangents.
#include <algorithm>
#include <cmath>
#include <dlop/plugin.hpp>

using dlop::Input, dlop::Mutable, dlop::OpResource, dlop::Optional, dlop::OptionalInput, dlop::OptionalOutput,
    dlop::Output, dlop::Variadic;

namespace {

template <class Element>
void fill(const Output& y, Element element) {
  for (int64_t i = 0, count = y.numel(); i < count; ++i) y.data<float>()[i] = static_cast<float>(element(i));
}

float at(const Input& x, int64_t i) { return x.data<float>()[i]; }

void sgd(Variadic<Mutable> ws, Variadic<Input> gs, double lr) {
  for (int64_t k = 0; k < ws.size(); ++k)
    fill(ws[k], [&](int64_t i) { return at(ws[k], i) - lr * at(gs[k], i); });
}

void rescale(Variadic<Mutable> ws, Variadic<Output> firsts, double by) {
  for (int64_t k = 0; k < ws.size(); ++k) {
    fill(firsts[k], [&](int64_t) { return ws[k].numel() > 0 ? at(ws[k], 0) : 0; });
    fill(ws[k], [&](int64_t i) { return at(ws[k], i) * by; });
  }
}

void rescale_backward(Variadic<Input> grad_firsts, Variadic<Input> grad_new_ws, Variadic<Output> grad_ws,
                      double by) {
  for (int64_t k = 0; k < grad_ws.size(); ++k)
    fill(grad_ws[k],
         [&](int64_t i) { return at(grad_new_ws[k], i) * by + (i == 0 ? at(grad_firsts[k], 0) : 0); });
}

void mix(Variadic<Input> xs, Input scale, Variadic<Input> counts, OptionalInput shift, Variadic<Output> ys,
         Output total, Variadic<Output> negated) {
  float sum = 0;
  for (int64_t k = 0; k < xs.size(); ++k) {
    fill(ys[k], [&](int64_t i) {
      return at(xs[k], i) * at(scale, 0) * static_cast<float>(counts[k].data<int32_t>()[i]) +
             (shift ? at(*shift, 0) : 0);
    });
    fill(negated[k], [&](int64_t i) { return -at(xs[k], i); });
    for (int64_t i = 0; i < xs[k].numel(); ++i) sum += at(xs[k], i);
  }
  *total.data<float>() = sum;
}

void products(Variadic<Input> as, Variadic<Input> bs, Variadic<Output> ys) {
  for (int64_t k = 0; k < as.size(); ++k) fill(ys[k], [&](int64_t i) { return at(as[k], i) * at(bs[k], i); });
}

void products_backward(Variadic<Input> grad_ys, Variadic<Input> as, Variadic<Input> bs,
                       Variadic<Output> grad_as, Variadic<Output> grad_bs) {
  products(grad_ys, bs, grad_as);
  products(grad_ys, as, grad_bs);
}

void total(Variadic<Input> xs, Output y) {
  fill(y, [&](int64_t) {
    float sum = 0;
    for (const Input x : xs) {
      for (int64_t i = 0; i < x.numel(); ++i) sum += at(x, i);
    }
    return sum;
  });
}

template <class Count>
void split(OpResource& res, Input x, Count /*count*/, Variadic<Output> ys) {
  int64_t begin = 0;
  for (const Output y : ys) {
    res.copy(x.sliced(-1, begin, begin + y.size(-1)), y);
    begin += y.size(-1);
  }
}

void split_backward(OpResource& res, Variadic<Input> grad_ys, Output grad_x) {
  int64_t begin = 0;
  for (const Input grad : grad_ys) {
    res.copy(grad, grad_x.sliced(-1, begin, begin + grad.size(-1)));
    begin += grad.size(-1);
  }
}

void clamp(Input x, Optional<double> lo, Optional<double> hi, Output y) {
  fill(y, [&](int64_t i) {
    return std::min<double>(std::max<double>(at(x, i), lo.value_or(-HUGE_VAL)), hi.value_or(HUGE_VAL));
  });
}

void clamp_backward(Input grad_y, Input x, Optional<double> lo, Optional<double> hi, Output grad_x) {
  fill(grad_x,
       [&](int64_t i) { return (lo && at(x, i) < *lo) || (hi && at(x, i) > *hi) ? 0 : at(grad_y, i); });
}

void given(Input /*x*/, Optional<int64_t> n, Optional<bool> flag, Optional<dlop::Str> mode,
           Optional<dlop::DType> to, Optional<dlop::Ints> sizes, Output y) {
  const int64_t values[] = {n.value_or(-1), flag ? int64_t{*flag} : -1, mode ? int64_t{*mode == "b"} : -1,
                            to ? static_cast<int64_t>(to->bytes()) : -1, sizes ? sizes->size() : -1};
  fill(y, [&](int64_t i) { return values[i]; });
}

void decay(Input x, int64_t step, double lr, Output y) {
  fill(y, [&](int64_t i) { return at(x, i) * lr / static_cast<double>(step); });
}

void head(OpResource& res, Input x, int64_t n, Output y) { res.copy(x.sliced(0, 0, n), y); }

void head_backward(Input grad_y, Input /*x*/, Output grad_x) {
  fill(grad_x, [&](int64_t i) { return i < grad_y.numel() ? at(grad_y, i) : 0; });
}

void twice(Input x, Output y) {
  fill(y, [&](int64_t i) { return 2 * at(x, i); });
}

// Both tensors are [N, H, W, C] in memory.
void add_channel(Input x, Output y) {
  fill(y, [&](int64_t i) { return at(x, i) + static_cast<float>(i % x.size(1)); });
}

void turn(const Input& from, const Input& angle, float sign, const Output& to) {
  for (int64_t i = 0; i < from.numel(); i += 2) {
    const float a = at(from, i), b = at(from, i + 1), by = sign * at(angle, i / 2 % angle.numel());
    to.data<float>()[i] = a * std::cos(by) - b * std::sin(by);
    to.data<float>()[i + 1] = a * std::sin(by) + b * std::cos(by);
  }
}

void rope(Mutable x, Input angle) { turn(x, angle, 1, x); }
void rope_backward(Input grad_new_x, Input angle, Output grad_x) { turn(grad_new_x, angle, -1, grad_x); }
void rope_tangent(Input tangent_x, Input angle, Output tangent_new_x) {
  turn(tangent_x, angle, 1, tangent_new_x);
}

void exponentiate(Mutable x) {
  fill(x, [&](int64_t i) { return std::exp(at(x, i)); });
}

void multiply(Input a, Input b, Output y) {
  fill(y, [&](int64_t i) { return at(a, i) * at(b, i); });
}

// `made` tells which early gradients it made: 1 for that of x, plus 2 for that of w.
void dot(Input x, Input w, Output loss, Output made, OptionalOutput early_x, OptionalOutput early_w) {
  float sum = 0;
  for (int64_t i = 0; i < x.numel(); ++i) sum += at(x, i) * at(w, i);
  *loss.data<float>() = sum;
  *made.data<int32_t>() = (early_x ? 1 : 0) + (early_w ? 2 : 0);
  if (early_x) fill(*early_x, [&](int64_t i) { return at(w, i); });
  if (early_w) fill(*early_w, [&](int64_t i) { return at(x, i); });
}

void dot_backward(Input grad_loss, OptionalInput early_x, OptionalInput early_w, OptionalOutput grad_x,
                  OptionalOutput grad_w) {
  if (grad_x) fill(*grad_x, [&](int64_t i) { return at(grad_loss, 0) * at(*early_x, i); });
  if (grad_w) fill(*grad_w, [&](int64_t i) { return at(grad_loss, 0) * at(*early_w, i); });
}

void sine(Input x, Output y) {
  fill(y, [&](int64_t i) { return std::sin(at(x, i)); });
}

void times_cosine(Input factor, Input x, Output y) {
  fill(y, [&](int64_t i) { return at(factor, i) * std::cos(at(x, i)); });
}

void sine_second(OptionalInput tangent_grad_y, OptionalInput tangent_x, Input grad_y, Input x,
                 Output tangent_grad_x) {
  fill(tangent_grad_x, [&](int64_t i) {
    return (tangent_grad_y ? at(*tangent_grad_y, i) * std::cos(at(x, i)) : 0) -
           (tangent_x ? at(*tangent_x, i) * at(grad_y, i) * std::sin(at(x, i)) : 0);
  });
}

void swap(Mutable a, Mutable b) {
  std::swap_ranges(a.data<float>(), a.data<float>() + a.numel(), b.data<float>());
}

void swap_backward(OpResource& res, Input grad_new_a, Input grad_new_b, Output grad_a, Output grad_b) {
  res.copy(grad_new_b, grad_a);
  res.copy(grad_new_a, grad_b);
}

void exponential(Input x, Output y, Output slope) {
  for (const Output& each : {y, slope}) fill(each, [&](int64_t i) { return std::exp(at(x, i)); });
}

void product_tangent(Input tangent_a, Input tangent_b, Input a, Input b, Output y) {
  fill(y, [&](int64_t i) { return at(tangent_a, i) * at(b, i) + at(a, i) * at(tangent_b, i); });
}

// The columns whose first element is positive, and their numbers.
void columns(Input x, dlop::DynamicOutput y, dlop::DynamicOutput index) {
  const int64_t width = x.size(1);
  const auto count =
      std::count_if(x.data<float>(), x.data<float>() + width, [](float each) { return each > 0; });
  int32_t* const chosen = index.allocate(count).data<int32_t>();
  for (int32_t column = 0, next = 0; column < width; ++column) {
    if (at(x, column) > 0) chosen[next++] = column;
  }
  fill(y.allocate(count), [&](int64_t i) { return at(x, i / count * width + chosen[i % count]); });
}

}  // namespace

DLOP_LIBRARY(real, lib) {
  lib.def("sgd(ws: mut f32[each N]+, gs: f32[each N]+, lr: float) -> ()").compute<sgd>();
  lib.def("sgd_any(ws: mut f32[each *S]+, gs: f32[each *S]+, lr: float) -> ()").compute<sgd>();
  lib.def("rescale(ws: mut f32[each *S]+, by: float = 2) -> (firsts: f32[]+)")
      .compute<rescale>()
      .backward("rescale_backward");
  lib.def(
         "rescale_backward(grad_firsts: f32[]+, grad_new_ws: f32[each *S]+, by: float) -> (grad_ws: "
         "f32[*S]+)")
      .compute<rescale_backward>();
  lib.def(
         "mix(xs: f32[each *S]+, scale: f32[], counts: i32[each *S]+, shift: f32[]?) -> (ys: f32[*S]+, "
         "total: f32[], negated: f32[*S]+)")
      .compute<mix>();
  lib.def("products(xs: f32[each *S]+, ws: f32[each *S]+) -> (ys: f32[*S]+)")
      .compute<products>()
      .backward("products_backward");
  lib.def(
         "products_backward(grad_ys: f32[each *S]+, xs: f32[each *S]+, ws: f32[each *S]+) -> (grad_xs: "
         "f32[*S]+, grad_ws: f32[*S]+)")
      .compute<products_backward>();
  lib.def("total(xs: f32[each *S]*) -> (y: f32[])").compute<total>();
  lib.def(
         "chunk(x: f32[..., N], parts: int) -> (ys: f32[..., N / parts]+(parts)) where parts >= 1, N % parts "
         "== 0")
      .compute<split<int64_t>>()
      .backward("split_backward");
  lib.def("split(x: f32[..., N], sizes: int[]) -> (ys: f32[..., sizes]+(len(sizes))) where sum(sizes) == N")
      .compute<split<dlop::Ints>>()
      .backward("split_backward");
  lib.def("split_backward(grad_ys: f32[..., each M]+) -> (grad_x: f32[..., sum(M)])")
      .compute<split_backward>();

  lib.def("clamp(x: f32[...], lo: float? = None, hi: float? = 6) -> (y: f32[...]) where hi >= 0")
      .compute<clamp>()
      .backward("clamp_backward");
  lib.def("clamp_backward(grad_y: f32[...], x: f32[...], lo: float?, hi: float?) -> (grad_x: f32[...])")
      .compute<clamp_backward>();
  lib.def(
         "given(x: f32[], n: int? = None, flag: bool?, mode: str? = None, to: dtype? = None, sizes: int[]? = "
         "None) -> (y: f32[5]) where n >= 0, mode: \"a\" | \"b\"")
      .compute<given>();
  lib.def("decay(x: f32[...], step: int, lr: float) -> (y: f32[...]) where step >= 1")
      .compute<decay>()
      .backward("decay_backward");
  lib.def("decay_backward(grad_y: f32[...], step: int, lr: float) -> (grad_x: f32[...]) where step >= 1")
      .compute<decay>();
  lib.def("head(x: f32[N, *D], n: int) -> (y: f32[n, *D]) where 0 <= n <= N")
      .compute<head>()
      .backward("head_backward");
  lib.def("head_backward(grad_y: f32[M, *D], x: f32[N, *D]) -> (grad_x: f32[N, *D]) where M <= N")
      .compute<head_backward>();

  lib.def("twice(x: f32[...]) -> (y: f32[...])").compute<twice>().backward("twice_backward");
  lib.def("twice_backward(grad_y: f32[...]) -> (grad_x: f32[...])").compute<twice>();
  lib.def("twice_like(x: f32[*S]) -> (y: f32[*S] like x)").compute<twice>();
  lib.def("add_channel(x: f32[N, C, H, W] channels_last) -> (y: f32[N, C, H, W] order(0, 2, 3, 1))")
      .compute<add_channel>();

  lib.def("rope(x: mut f32[..., N, 2], angle: f32[N]) -> ()")
      .compute<rope>()
      .backward("rope_backward")
      .tangent("rope_tangent");
  lib.def("rope_backward(grad_new_x: f32[..., N, 2], angle: f32[N]) -> (grad_x: f32[..., N, 2])")
      .compute<rope_backward>();
  lib.def("rope_tangent(tangent_x: f32[..., N, 2], angle: f32[N]) -> (tangent_new_x: f32[..., N, 2])")
      .compute<rope_tangent>();
  lib.def("exponentiate(x: mut f32[...]) -> ()").compute<exponentiate>().backward("exponentiate_backward");
  lib.def("exponentiate_backward(grad_new_x: f32[...], new_x: f32[...]) -> (grad_x: f32[...])")
      .compute<multiply>();

  lib.def(
         "dot(x: f32[N], w: f32[N]) -> (loss: f32[], made: i32[], early_x: saved f32[N]? for x, early_w: "
         "saved f32[N]? for w)")
      .compute<dot>()
      .backward("dot_backward");
  lib.def(
         "dot_backward(grad_loss: f32[], early_x: f32[N]?, early_w: f32[M]?) -> (grad_x: f32[N]?, grad_w: "
         "f32[M]?)")
      .compute<dot_backward>();

  lib.def("swap(a: mut f32[N], b: mut f32[N]) -> ()").compute<swap>().backward("swap_backward");
  lib.def("swap_backward(grad_new_a: f32[N], grad_new_b: f32[N]) -> (grad_a: f32[N], grad_b: f32[N])")
      .compute<swap_backward>();

  // Its tangent op leaves out that of `slope`, which a Hessian would need.
  lib.def("exp(x: f32[...]) -> (y: f32[...], slope: saved f32[...])")
      .compute<exponential>()
      .backward("exp_backward")
      .tangent("exp_tangent");
  lib.def("exp_tangent(tangent_x: f32[...], y: f32[...]) -> (tangent_y: f32[...])").compute<multiply>();
  lib.def("exp_backward(grad_y: f32[...], slope: f32[...]) -> (grad_x: f32[...])")
      .compute<multiply>()
      .tangent("exp_second");
  lib.def(
         "exp_second(tangent_grad_y: f32[...], tangent_slope: f32[...], grad_y: f32[...], slope: f32[...]) "
         "-> (tangent_grad_x: f32[...])")
      .compute<product_tangent>();

  lib.def("columns(x: f32[M, N]) -> (y: f32[M, n <= N], index: i32[n]) where M >= 1").compute<columns>();

  lib.def("sine(x: f32[...]) -> (y: f32[...])")
      .compute<sine>()
      .backward("sine_backward")
      .tangent("sine_tangent");
  lib.def("sine_tangent(tangent_x: f32[...], x: f32[...]) -> (tangent_y: f32[...])").compute<times_cosine>();
  lib.def("sine_backward(grad_y: f32[...], x: f32[...]) -> (grad_x: f32[...])")
      .compute<times_cosine>()
      .tangent("sine_second");
  lib.def(
         "sine_second(tangent_grad_y: f32[...]?, tangent_x: f32[...]?, grad_y: f32[...], x: f32[...]) -> "
         "(tangent_grad_x: f32[...])")
      .compute<sine_second>();
}
