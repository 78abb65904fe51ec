// Small ops for a device alone, each of which leans on one thing that the host does for it.
#include <dlop/plugin/cuda.hpp>

using dlop::Input, dlop::OpResource, dlop::Output;

template <class T>
void square_as(OpResource& res, const T* x, T* y, int64_t count) {
  dlop::launch(res, count,
               [=] __device__(int64_t i) { y[i] = T(dlop::Wide<T>(x[i]) * dlop::Wide<T>(x[i])); });
}

void square(OpResource& res, Input x, Output y) {
  dlop::dispatch_float(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    square_as(res, x.data<T>(), y.data<T>(), y.numel());
  });
}

void square_backward(OpResource& res, Input grad_y, Input x, Output grad_x) {
  const float *grads = grad_y.data<float>(), *values = x.data<float>();
  float* out = grad_x.data<float>();
  dlop::launch(res, x.numel(), [=] __device__(int64_t i) { out[i] = 2 * values[i] * grads[i]; });
}

void scale(OpResource& res, Input x, Input by, Output y) {
  const float *values = x.data<float>(), *factors = by.data<float>();
  float* out = y.data<float>();
  dlop::launch(res, x.numel(), [=] __device__(int64_t i) { out[i] = values[i] * factors[i]; });
}

void scale_backward(OpResource& res, Input grad_y, Input x, Input by, Output grad_x, Output grad_by) {
  scale(res, grad_y, by, grad_x);
  scale(res, grad_y, x, grad_by);
}

void same(OpResource& res, Input x, Output y) { res.copy(x, y); }

// The squares pass through the far end of the workspace.
void square_slowly(OpResource& res, Input x, int64_t floats, Output y) {
  float* squares = res.workspace<float>(floats + x.numel()) + floats;
  square_as(res, x.data<float>(), squares, x.numel());
  float* out = y.data<float>();
  dlop::launch(res, x.numel(), [=] __device__(int64_t i) { out[i] = squares[i]; });
}

void fourth_power(OpResource& res, Input x, Output y) {
  const auto squares = res.tensor_like(x);
  if (reinterpret_cast<uintptr_t>(squares.data<float>()) % 64 != 0) dlop::fail(DLOP_FAILED, "unaligned");
  res.call("square", {x}, {squares});
  res.call("square", {squares}, {y});
}

void head(OpResource& res, Input x, Input count, dlop::DynamicOutput y) {
  const int64_t size = res.read_back(count.data<int64_t>());
  res.copy(x.sliced(0, 0, size), y.allocate(size));
}

void peek(OpResource& res, Input x) { res.read_back(x.data<float>()); }

void give_up(OpResource& res, Input x, Output y) {
  square_slowly(res, x, 100, y);
  dlop::fail(DLOP_FAILED, "gave up");
}

DLOP_LIBRARY(kernels, lib) {
  lib.def("square(x: T[...]) -> (y: T[...] reuses x) where T: f32 | f64 | f16 | bf16")
      .compute<square>(dlop::cuda)
      .backward("square_backward");
  lib.def("square_backward(grad_y: f32[...], x: f32[...]) -> (grad_x: f32[...])")
      .compute<square_backward>(dlop::cuda);
  lib.def("scale(x: f32[...], by: f32[...]) -> (y: f32[...])")
      .compute<scale>(dlop::cuda)
      .backward("scale_backward");
  lib.def(
         "scale_backward(grad_y: f32[...], x: f32[...], by: f32[...]) -> (grad_x: f32[...], grad_by: "
         "f32[...])")
      .compute<scale_backward>(dlop::cuda);
  lib.def("same(x: T[...]) -> (y: T[...])").compute<same>(dlop::cuda).strided();
  lib.def("square_slowly(x: f32[N], floats: int) -> (y: f32[N])").compute<square_slowly>(dlop::cuda);
  lib.def("fourth_power(x: f32[N]) -> (y: f32[N])").compute<fourth_power>(dlop::cuda);
  lib.def("head(x: f32[N], count: i64[1]) -> (y: f32[n <= N])").compute<head>(dlop::cuda);
  lib.def("peek(x: f32[1]) -> ()").compute<peek>(dlop::cuda).synchronizes();
  lib.def("peek_unannounced(x: f32[1]) -> ()").compute<peek>(dlop::cuda);
  lib.def("give_up(x: f32[N]) -> (y: f32[N])").compute<give_up>(dlop::cuda);
}
