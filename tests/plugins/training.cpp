// Ops for the corners of autograd, autocast and threads that the examples do not reach.
#include <pthread.h>

#include <dlop/plugin.hpp>

using dlop::Input, dlop::Mutable, dlop::OpResource, dlop::OptionalInput, dlop::OptionalOutput, dlop::Output;

template <class T, class Element>
void fill(Output y, Element element) {
  for (int64_t i = 0; i < y.numel(); ++i) y.data<T>()[i] = element(i);
}

void multiply(Input a, Input b, Output y) {
  fill<float>(y, [&](int64_t i) { return a.data<float>()[i] * b.data<float>()[i]; });
}

void scale_backward(Input grad_y, Input x, Input w, OptionalOutput grad_w, OptionalOutput grad_x) {
  if (grad_w) multiply(grad_y, x, *grad_w);
  if (grad_x) multiply(grad_y, w, *grad_x);
}

void cube(Input x, Output y) {
  fill<double>(y, [&, at = x.data<double>()](int64_t i) { return at[i] * at[i] * at[i]; });
}

void cube_backward(Input grad_y, Input x, Output grad_x) {
  fill<double>(
      grad_x, [&, at = x.data<double>()](int64_t i) { return 3 * at[i] * at[i] * grad_y.data<double>()[i]; });
}

void cube_second(Input grad_grad_x, Input grad_y, Input x, Output grad_grad_y, Output grad_x) {
  cube_backward(grad_grad_x, x, grad_grad_y);
  fill<double>(grad_x, [&](int64_t i) {
    return 6 * x.data<double>()[i] * grad_y.data<double>()[i] * grad_grad_x.data<double>()[i];
  });
}

void accumulate(Mutable total, Input x) {
  for (int64_t i = 0; i < x.numel(); ++i) total.data<float>()[i] += x.data<float>()[i];
}

void times_previous(Mutable previous, Input x, Output y) {
  fill<float>(y, [&](int64_t i) { return previous.data<float>()[i] * x.data<float>()[i]; });
  for (int64_t i = 0; i < x.numel(); ++i) previous.data<float>()[i] = x.data<float>()[i];
}

void total(OpResource& res, Input x, Output y) { res.sum(x, y); }

void shift(Input x, OptionalInput bias, double by, Output y) {
  fill<float>(y, [&](int64_t i) { return x.data<float>()[i] + (bias ? bias->data<float>()[i] : 0) + by; });
}

void cast(Input x, dlop::DType /*to*/, Output y) {
  dlop::dispatch<float, double>(
      y.dtype(), [&](auto zero) { fill<decltype(zero)>(y, [&](int64_t i) { return x.data<float>()[i]; }); });
}

void threads(OpResource& res, Input /*x*/, int64_t workspace, Output y) {
  res.workspace<char>(workspace);
  res.parallel_for(y.numel(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) y.data<int64_t>()[i] = static_cast<int64_t>(pthread_self());
  });
}

void keep(OpResource& res, Input a, Input /*b*/, Output y) { res.copy(a, y); }

struct Packing {
  uint64_t identity = 0;
  uint64_t version = 0;
  int count = 0;
  float sum = 0;
};

// Gives how often this state has packed a weight, which no real op would, and the sum that it found.
void packed(dlop::State<Packing> state, Input /*x*/, Input w, Output y) {
  if (!w.is_vouched() || state->count == 0 || w.identity() != state->identity ||
      w.version() != state->version) {
    *state = {w.is_vouched() ? w.identity() : 0, w.is_vouched() ? w.version() : 0, state->count + 1};
    dlop::dispatch<float, dlop::bf16>(w.dtype(), [&](auto zero) {
      for (int64_t i = 0; i < w.numel(); ++i) state->sum += static_cast<float>(w.data<decltype(zero)>()[i]);
    });
  }
  fill<float>(y, [&](int64_t i) { return i == 0 ? static_cast<float>(state->count) : state->sum; });
}

void fails(Input /*x*/, Output /*y*/) { dlop::fail(DLOP_FAILED, "out of luck"); }

DLOP_LIBRARY(training, lib) {
  lib.def("scale(x: f32[...], w: f32[...]) -> (y: f32[...])").compute<multiply>().backward("scale_backward");
  lib.def(
         "scale_backward(grad_y: f32[...], x: f32[...], w: f32[...])"
         " -> (grad_w: f32[...]?, grad_x: f32[...]? reuses grad_y)")
      .compute<scale_backward>();
  lib.def("cube(x: f64[...]) -> (y: f64[...])").compute<cube>().backward("cube_backward");
  lib.def("cube_backward(grad_y: f64[...], x: f64[...]) -> (grad_x: f64[...])")
      .compute<cube_backward>()
      .backward("cube_second");
  lib.def(
         "cube_second(grad_grad_x: f64[...], grad_y: f64[...], x: f64[...]) -> (grad_grad_y: f64[...], "
         "grad_x: f64[...])")
      .compute<cube_second>();
  lib.def("accumulate(total: mut f32[..., N], x: f32[..., N]) -> ()").compute<accumulate>();
  lib.def("times_previous(previous: mut f32[N], x: f32[N]) -> (y: f32[N])")
      .compute<times_previous>()
      .backward("times_previous_backward");
  lib.def("times_previous_backward(grad_y: f32[N], previous: f32[N]) -> (grad_x: f32[N])")
      .compute<multiply>();
  lib.def("total(x: f32[..., N]) -> (y: summed f32[N])").compute<total>();
  lib.def("shift(x: f32[N], bias: f32[N]?, by: float) -> (y: f32[N])").compute<shift>();
  lib.def("cast(x: f32[...], to: dtype) -> (y: to[...]) where to: f32 | f64").compute<cast>();
  lib.def("first(a: T[N, 4], b: T[M, 4]) -> (y: T[N, 4]) where T: f32 | bf16 | f16").compute<keep>();
  lib.def("narrow(a: T[N, 4], b: T[M, 4]) -> (y: T[N, 4]) where T: bf16").compute<keep>();
  lib.def("rounded(a: T[N, 4], b: U[M, 4]) -> (y: T[N, 4]) where T: f32 | bf16, U: f32, autocast T")
      .compute<keep>();
  lib.def("packed(x: T[2], w: T[M, N]) -> (y: f32[2]) where T: f32 | bf16, autocast T").compute<packed>();
  lib.def("threads(x: f32[N], workspace: int = 0) -> (y: i64[N])").compute<threads>();
  lib.def("fails(x: f32[]) -> (y: f32[])").compute<fails>();
}
