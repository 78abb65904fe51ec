// RMSNorm, whose forward saves one number for each row, and whose backward sums over the rows.
#include <cmath>
#include <dlop/plugin.hpp>

using dlop::Input, dlop::OpResource, dlop::Output;

// The fewest rows that are worth a thread.
constexpr int64_t kGrain = 16;

void rms_norm(OpResource& res, Input x, Input weight, float eps, Output y, Output rstd) {
  const int64_t d = x.size(-1);
  const float* w = weight.data<float>();
  res.parallel_for(rstd.numel(), kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* in = x.data<float>() + row * d;
      float* out = y.data<float>() + row * d;
      float squares = 0;
      for (int64_t i = 0; i < d; ++i) squares += in[i] * in[i];
      const float r = 1 / std::sqrt(squares / float(d) + eps);
      for (int64_t i = 0; i < d; ++i) out[i] = in[i] * r * w[i];
      rstd.data<float>()[row] = r;
    }
  });
}

void rms_norm_backward(OpResource& res, Input grad_y, Input x, Input weight, Input rstd, Output grad_x,
                       Output grad_weight) {
  const int64_t d = x.size(-1);
  const float* w = weight.data<float>();
  const auto terms = res.tensor_like(x);
  res.parallel_for(rstd.numel(), kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float *grad = grad_y.data<float>() + row * d, *in = x.data<float>() + row * d;
      float *term = terms.data<float>() + row * d, *out = grad_x.data<float>() + row * d;
      const float r = rstd.data<float>()[row];
      float mean = 0;
      for (int64_t i = 0; i < d; ++i) term[i] = grad[i] * in[i] * r;
      for (int64_t i = 0; i < d; ++i) mean += term[i] * w[i];
      mean /= float(d);
      for (int64_t i = 0; i < d; ++i) out[i] = r * (grad[i] * w[i] - in[i] * r * mean);
    }
  });
  res.sum(terms, grad_weight);
}

DLOP_LIBRARY(rms_norm, lib) {
  lib.def(
         "rms_norm(x: f32[..., D], weight: f32[D], eps: float = 1e-6)"
         " -> (y: f32[..., D], rstd: saved f32[...])")
      .doc("x * weight / sqrt(mean(x * x) + eps), with the mean over the last dimension.")
      .compute<rms_norm>()
      .backward("rms_norm_backward");
  lib.def(
         "rms_norm_backward(grad_y: f32[..., D], x: f32[..., D], weight: f32[D], rstd: f32[...])"
         " -> (grad_x: f32[..., D], grad_weight: summed f32[D])")
      .compute<rms_norm_backward>();
}
