// RMSNorm, whose forward saves one number for each row, and whose backward sums over the rows.
#include <cmath>
#include <dlop/simd.hpp>

namespace simd = dlop::simd;
using dlop::Input, dlop::OpResource, dlop::Output, dlop::Row;

// The fewest rows that are worth a thread.
int64_t grain_for(Input x) { return 1 + 32768 / (x.size(-1) + 1); }

void rms_norm(OpResource& res, Input x, Input weight, float eps, Output y, Output rstd) {
  dlop::dispatch<float, dlop::bf16>(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const auto in = x.as<T, 2>();
    const auto out = y.as<T, 2>();
    const auto w = weight.as<T, 1>();
    const auto scales = rstd.as<float, 1>();
    res.parallel_for(in.size(0), grain_for(x), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const float squares = simd::reduce_sum(in[row], [](auto v) { return v * v; });
        const float r = scales(row) = 1 / std::sqrt(squares / float(w.size()) + eps);
        simd::map(out[row], in[row], w, [=](auto v, auto gain) { return v * r * gain; });
      }
    });
  });
}

void rms_norm_backward(OpResource& res, Input grad_y, Input x, Input weight, Input rstd, Output grad_x,
                       Output grad_weight) {
  dlop::dispatch<float, dlop::bf16>(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const auto grads = grad_y.as<T, 2>(), in = x.as<T, 2>();
    const auto out = grad_x.as<T, 2>();
    const auto w = weight.as<T, 1>();
    const auto scales = rstd.as<float, 1>();
    const auto add_rows = [&](int64_t begin, int64_t end, Row<float> totals) {
      for (int64_t row = begin; row < end; ++row) {
        const float r = scales(row);
        const auto product = [=](auto grad, auto v, auto gain) { return grad * (v * r) * gain; };
        const float mean = simd::reduce_sum(grads[row], in[row], w, product) / float(w.size());
        simd::update(out[row], totals, grads[row], in[row], w,
                     [=](auto& result, auto& total, auto grad, auto v, auto gain) {
                       result = r * (grad * gain - v * r * mean);
                       total += grad * (v * r);
                     });
      }
    };
    const Row<float> totals = res.parallel_sum<float>(in.size(0), grain_for(x), w.size(), add_rows);
    simd::map(grad_weight.as<T, 1>(), totals, [](auto total) { return total; });
  });
}

DLOP_LIBRARY(rms_norm, lib) {
  lib.def(
         "rms_norm(x: T[..., D], weight: T[D], eps: float = 1e-6)"
         " -> (y: T[..., D], rstd: saved f32[...]) where T: f32 | bf16")
      .doc("x * weight / sqrt(mean(x * x) + eps), with the mean over the last dimension.")
      .compute<rms_norm>()
      .backward("rms_norm_backward");
  lib.def(
         "rms_norm_backward(grad_y: T[..., D], x: T[..., D], weight: T[D], rstd: f32[...])"
         " -> (grad_x: T[..., D], grad_weight: summed T[D]) where T: f32 | bf16")
      .compute<rms_norm_backward>();
}
