// Ops of which substitution can know only the signature, the kernel and the backward.
#include <algorithm>
#include <cmath>
#include <dlop/plugin.hpp>

using dlop::Input, dlop::Output;

namespace {

// Calls `row(offset, length)` for each row of x.
template <class Row>
void each_row(const Input& x, Row row) {
  const int64_t length = x.size(-1);
  for (int64_t at = 0; at < x.numel(); at += length) row(at, length);
}

float inverse_rms(const float* x, int64_t length, float eps) {
  float sum = 0;
  for (int64_t i = 0; i < length; ++i) sum += x[i] * x[i];
  return 1 / std::sqrt(sum / static_cast<float>(length) + eps);
}

void norm(Input w, Input x, float eps, Output y) {
  each_row(x, [&](int64_t at, int64_t length) {
    const float* row = x.data<float>() + at;
    const float scale = inverse_rms(row, length, eps);
    for (int64_t i = 0; i < length; ++i) y.data<float>()[at + i] = row[i] * scale * w.data<float>()[i];
  });
}

void norm_backward(Input grad_y, Input w, Input x, float eps, Output grad_w, Output grad_x) {
  std::fill_n(grad_w.data<float>(), grad_w.numel(), 0.0F);
  each_row(x, [&](int64_t at, int64_t length) {
    const float *row = x.data<float>() + at, *grad = grad_y.data<float>() + at, *weight = w.data<float>();
    const float scale = inverse_rms(row, length, eps);
    float along = 0;
    for (int64_t i = 0; i < length; ++i) along += grad[i] * weight[i] * row[i] * scale;
    along /= static_cast<float>(length);
    for (int64_t i = 0; i < length; ++i) {
      grad_x.data<float>()[at + i] = (grad[i] * weight[i] - row[i] * scale * along) * scale;
      grad_w.data<float>()[i] += grad[i] * row[i] * scale;
    }
  });
}

void add_norm(Input x, Input residual, Input w, float eps, Output y, Output sum) {
  for (int64_t i = 0; i < x.numel(); ++i)
    sum.data<float>()[i] = x.data<float>()[i] + residual.data<float>()[i];
  each_row(x, [&](int64_t at, int64_t length) {
    const float* row = sum.data<float>() + at;
    const float scale = inverse_rms(row, length, eps);
    for (int64_t i = 0; i < length; ++i) y.data<float>()[at + i] = row[i] * scale * w.data<float>()[i];
  });
}

void turn(Input x, Input cos, Input sin, Output y) {
  each_row(x, [&](int64_t at, int64_t length) {
    for (int64_t i = at, half = length / 2; i < at + length; ++i) {
      const float other = i - at < half ? -x.data<float>()[i + half] : x.data<float>()[i - half];
      y.data<float>()[i] = x.data<float>()[i] * cos.data<float>()[i] + other * sin.data<float>()[i];
    }
  });
}

void turn_both(Input q, Input k, Input cos, Input sin, Output new_q, Output new_k) {
  turn(q, cos, sin, new_q);
  turn(k, cos, sin, new_k);
}

void power(Input x, int64_t n, bool negate, Output y) {
  for (int64_t i = 0; i < x.numel(); ++i)
    y.data<float>()[i] = (negate ? -1.0F : 1.0F) * std::pow(x.data<float>()[i], static_cast<float>(n));
}

// Its variance is the mean square less the squared mean, which is all rounding if the mean is large.
void hasty_standardise(Input x, float eps, Output y) {
  each_row(x, [&](int64_t at, int64_t length) {
    const float* row = x.data<float>() + at;
    float mean = 0, square = 0;
    for (int64_t i = 0; i < length; ++i) {
      mean += row[i] / static_cast<float>(length);
      square += row[i] * row[i] / static_cast<float>(length);
    }
    for (int64_t i = 0; i < length; ++i)
      y.data<float>()[at + i] = (row[i] - mean) / std::sqrt(square - mean * mean + eps);
  });
}

// It turns a NaN into 0.
void relu_squared(Input x, Output y) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    const float value = x.data<float>()[i];
    y.data<float>()[i] = value > 0 ? value * value : 0;
  }
}

}  // namespace

DLOP_LIBRARY(opaque, lib) {
  lib.def("norm(w: f32[D], x: f32[..., D], eps: float) -> (y: f32[..., D]) where D % 4 == 0")
      .compute<norm>()
      .backward("norm_backward");
  lib.def(
         "norm_backward(grad_y: f32[..., D], w: f32[D], x: f32[..., D], eps: float)"
         " -> (grad_w: summed f32[D], grad_x: f32[..., D])")
      .compute<norm_backward>();
  lib.def(
         "add_norm(x: f32[..., D], residual: f32[..., D], w: f32[D], eps: float = 1e-6)"
         " -> (y: f32[..., D], sum: f32[..., D])")
      .compute<add_norm>();
  lib.def(
         "turn_both(q: f32[..., D], k: f32[..., D], cos: f32[..., D], sin: f32[..., D])"
         " -> (new_q: f32[..., D], new_k: f32[..., D]) where D % 2 == 0")
      .compute<turn_both>();
  lib.def("power(x: f32[...], n: int, negate: bool = false) -> (y: f32[...])").compute<power>();
  lib.def("hasty_standardise(x: f32[..., D], eps: float = 1e-5) -> (y: f32[..., D])")
      .compute<hasty_standardise>();
  lib.def("relu_squared(x: f32[...]) -> (y: f32[...])").compute<relu_squared>();
}
