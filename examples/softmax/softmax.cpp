// The op that the tutorials build: a softmax over the last dimension, and its backward.
#include <dlop/simd.hpp>

namespace simd = dlop::simd;
using dlop::Input, dlop::OpResource, dlop::Output, dlop::Row;

template <class T>
void softmax_row(Row<const T> x, float scale, Row<T> y, Row<float> scratch) {
  simd::map(scratch, x, [=](auto v) { return scale * v; });
  const float largest = simd::reduce_max(scratch);
  simd::update(scratch, [=](auto& v) { v = exp(v - largest); });
  const float share = 1 / simd::reduce_sum(scratch);
  simd::map(y, scratch, [=](auto v) { return share * v; });
}

void softmax(OpResource& res, Input x, float scale, Output y) {
  dlop::dispatch<float, dlop::bf16>(x.dtype(), [&](auto zero) {
    const auto in = x.as<decltype(zero), 2>();
    const auto out = y.as<decltype(zero), 2>();
    const int64_t n = in.size(1), grain = 8192 / (n + 1);
    res.parallel_for<float>(in.size(0), grain, n, [&](int64_t begin, int64_t end, Row<float> scratch) {
      for (int64_t row = begin; row < end; ++row) softmax_row(in[row], scale, out[row], scratch);
    });
  });
}

template <class T>
void softmax_backward_row(Row<const T> grad_y, Row<const T> y, float scale, Row<T> grad_x) {
  const float mean = simd::reduce_sum(y, grad_y, [](auto p, auto grad) { return p * grad; });
  simd::update(grad_x, y, grad_y, [=](auto& out, auto p, auto grad) { out = scale * p * (grad - mean); });
}

void softmax_backward(OpResource& res, Input grad_y, Input y, float scale, Output grad_x) {
  dlop::dispatch<float, dlop::bf16>(y.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const auto grad = grad_y.as<T, 2>(), p = y.as<T, 2>();
    const auto out = grad_x.as<T, 2>();
    res.parallel_for(p.size(0), 16384 / (p.size(1) + 1), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) softmax_backward_row(grad[row], p[row], scale, out[row]);
    });
  });
}

DLOP_LIBRARY(softmax, lib) {
  lib.def("softmax(x: T[..., N], scale: float = 1) -> (y: T[..., N]) where T: f32 | bf16")
      .doc("exp(scale * x), divided by its sum over the last dimension.")
      .compute<softmax>()
      .backward("softmax_backward");
  lib.def(
         "softmax_backward(grad_y: T[..., N], y: T[..., N], scale: float) -> (grad_x: T[..., N])"
         " where T: f32 | bf16")
      .compute<softmax_backward>();
}
