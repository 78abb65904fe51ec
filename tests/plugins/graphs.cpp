// Ops with the shapes, gradients and services that the examples lack, for the bridges to graph runtimes.
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <complex>
#include <dlop/plugin.hpp>

using namespace dlop;

namespace {

template <class Formula>
void fill(Output y, Formula formula) {
  for (int64_t i = 0; i < y.numel(); ++i) y.data<float>()[i] = formula(i);
}

float at(const Input& x, int64_t i) { return x.data<float>()[i]; }

void product(Input a, Input b, Output y) {
  fill(y, [&](int64_t i) { return at(a, i) * at(b, i); });
}

void product_backward(Input grad_y, Input a, Input b, OptionalOutput grad_a, OptionalOutput grad_b) {
  if (grad_a) product(grad_y, b, *grad_a);
  if (grad_b) product(grad_y, a, *grad_b);
}

void sine(Input x, Output y) {
  fill(y, [&](int64_t i) { return std::sin(at(x, i)); });
}

void sine_backward(Input grad_y, Input x, Output grad_x) {
  fill(grad_x, [&](int64_t i) { return at(grad_y, i) * std::cos(at(x, i)); });
}

void sine_twice_backward(Input grad_grad_x, Input grad_y, Input x, Output grad_grad_y, Output grad_x) {
  sine_backward(grad_grad_x, x, grad_grad_y);
  fill(grad_x, [&](int64_t i) { return -at(grad_grad_x, i) * at(grad_y, i) * std::sin(at(x, i)); });
}

void take(Input x, Input index, Output y) {
  dispatch<int32_t, int64_t>(index.dtype(), [&](auto zero) {
    fill(y, [&](int64_t i) { return at(x, index.data<decltype(zero)>()[i]); });
  });
}

void take_backward(Input grad_y, Input x, Input index, Output grad_x) {
  fill(grad_x, [](int64_t) { return 0.0f; });
  for (int64_t i = 0; i < index.numel(); ++i) {
    grad_x.data<float>()[index.data<int32_t>()[i] % x.numel()] += at(grad_y, i);
  }
}

void thread_ids(OpResource& res, Input /*like*/, Output ids) {
  res.parallel_for(ids.numel(), 1, [&](int64_t begin, int64_t end) {
    usleep(30000);
    for (int64_t i = begin; i < end; ++i) ids.data<int32_t>()[i] = syscall(SYS_gettid);
  });
}

void in_place(Input x, Output y) {
  fill(y, [&](int64_t) { return x.data<float>() == y.data<float>(); });
}

void vouched(Input x, Output y) { *y.data<int32_t>() = (x.raw().flags & DLOP_TENSOR_VOUCHED) != 0; }

void check_finite(Input x) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    if (!std::isfinite(at(x, i))) fail(DLOP_INVALID_ARGUMENT, "it met %g", at(x, i));
  }
}

void runs_so_far(State<int32_t> count, Input /*x*/, int64_t /*tag*/, Output y) {
  *y.data<int32_t>() = ++*count;
}

std::atomic<int32_t> num_ticks = 0;

void tick(Input /*x*/) { ++num_ticks; }
void take_ticks(Output count) { *count.data<int32_t>() = num_ticks.exchange(0); }

void exponential(Input x, Output y, Output s) {
  for (const Output& each : {y, s}) fill(each, [&](int64_t i) { return std::exp(at(x, i)); });
}

void product_twice_backward(Input grad_grad_x, Input grad_y, Input s, Output grad_grad_y, Output grad_s) {
  product(grad_grad_x, s, grad_grad_y);
  product(grad_grad_x, grad_y, grad_s);
}

// y = a * b, or a * conj(b).
template <bool kConjugate>
void complex_product(Input a, Input b, Output y) {
  using Complex = std::complex<float>;
  for (int64_t i = 0; i < y.numel(); ++i) {
    const Complex factor = b.data<Complex>()[i];
    y.data<Complex>()[i] = a.data<Complex>()[i] * (kConjugate ? std::conj(factor) : factor);
  }
}

void complex_product_backward(Input grad_y, Input a, Input b, Output grad_a, Output grad_b) {
  complex_product<true>(grad_y, b, grad_a);
  complex_product<true>(grad_y, a, grad_b);
}

void scaled(Input x, double by, int64_t plus, bool negated, Output y) {
  fill(y, [&](int64_t i) {
    return static_cast<float>((at(x, i) * by + static_cast<double>(plus)) * (negated ? -1 : 1));
  });
}

void pair(Input x, OptionalInput /*like*/, OptionalOutput same, Output y) {
  if (same) fill(*same, [](int64_t) { return 1.0f; });
  fill(y, [&](int64_t i) { return -at(x, i); });
}

}  // namespace

DLOP_LIBRARY(graphs, lib) {
  lib.def("product(a: f32[...], b: f32[...]) -> (y: f32[...])")
      .compute<product>()
      .backward("product_backward");
  lib.def(
         "product_backward(grad_y: f32[...], a: f32[...], b: f32[...]) -> (grad_a: f32[...]?, grad_b: "
         "f32[...]?)")
      .compute<product_backward>();
  lib.def("sine(x: f32[...]) -> (y: f32[...])").compute<sine>().backward("sine_backward");
  lib.def("sine_backward(grad_y: f32[...], x: f32[...]) -> (grad_x: f32[...])")
      .compute<sine_backward>()
      .backward("sine_twice_backward");
  lib.def(
         "sine_twice_backward(grad_grad_x: f32[...], grad_y: f32[...], x: f32[...])"
         " -> (grad_grad_y: f32[...], grad_x: f32[...])")
      .compute<sine_twice_backward>();
  lib.def("take(x: T[N], index: I[M]) -> (y: T[M]) where T: f32 | f64, I: i32 | i64")
      .compute<take>()
      .backward("take_backward");
  lib.def("take_backward(grad_y: f32[M], x: f32[N], index: i32[M]) -> (grad_x: f32[N])")
      .compute<take_backward>();
  lib.def("in_place(x: f32[N]) -> (y: f32[N] reuses x)").compute<in_place>();
  lib.def("vouched(x: f32[N]) -> (y: i32[])").compute<vouched>();
  lib.def("thread_ids(like: f32[N]) -> (ids: i32[N])").compute<thread_ids>();
  lib.def("finite(x: f32[...]) -> ()").compute<check_finite>();
  lib.def("runs_so_far(x: T[*S], tag: int = 0) -> (y: i32[])").compute<runs_so_far>();
  lib.def("tick(x: f32[]) -> ()").compute<tick>();
  lib.def("take_ticks() -> (count: i32[])").compute<take_ticks>();
  lib.def("scaled(x: f32[...], by: float = 1, plus: int = 0, negated: bool = false) -> (y: f32[...])")
      .compute<scaled>();
  lib.def("pair(x: f32[N], like: f32[M]?) -> (same: f32[M]?, y: f32[N])").compute<pair>();

  // A second derivative would need the gradient of `s`, which the backward does not take.
  lib.def("exp_once(x: f32[...]) -> (y: f32[...], s: saved f32[...])")
      .compute<exponential>()
      .backward("exp_once_backward");
  lib.def("exp_once_backward(grad_y: f32[...], s: f32[...]) -> (grad_x: f32[...])")
      .compute<product>()
      .backward("exp_once_twice");
  lib.def(
         "exp_once_twice(grad_grad_x: f32[...], grad_y: f32[...], s: f32[...])"
         " -> (grad_grad_y: f32[...], grad_s: f32[...])")
      .compute<product_twice_backward>();

  lib.def("complex_product(a: c64[...], b: c64[...]) -> (y: c64[...])")
      .compute<complex_product<false>>()
      .backward("complex_product_backward");
  lib.def(
         "complex_product_backward(grad_y: c64[...], a: c64[...], b: c64[...]) -> (grad_a: c64[...], grad_b: "
         "c64[...])")
      .compute<complex_product_backward>();
}
