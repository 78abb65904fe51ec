// Faults in values: at extremes, in one dtype, between calls that should agree, and in the formula itself.
#include <cfloat>

#include "twins.hpp"

template <class Function>
void map(const Input& x, const Output& y, Function function) {
  std::transform(in(x), in(x) + x.numel(), out(y), function);
}

template <class Function>
void chain(const Input& grad_y, const Input& x, const Output& grad_x, Function slope) {
  for (int64_t i = 0; i < x.numel(); ++i) out(grad_x)[i] = in(grad_y)[i] * slope(in(x)[i]);
}

// A maximum that a NaN reaches.
float greatest(const float* row, int64_t n, float top) {
  for (int64_t i = 0; i < n; ++i) top = row[i] > top || std::isnan(row[i]) ? row[i] : top;
  return top;
}

template <class Shift>
void softmax_by(const Input& x, const Output& y, Shift shift) {
  for_rows(x, y, [&](const float* row, float* to, int64_t n) {
    const float top = shift(row, n);
    float total = 0;
    for (int64_t i = 0; i < n; ++i) total += to[i] = std::exp(row[i] - top);
    for (int64_t i = 0; i < n; ++i) to[i] /= total;
  });
}

template <bool Bug>
void softmax(Input x, Output y) {
  softmax_by(x, y, [](const float* row, int64_t n) { return Bug ? 0 : greatest(row, n, -INFINITY); });
}

template <bool Bug>
void negative_softmax(Input x, Output y) {
  softmax_by(x, y, [](const float* row, int64_t n) { return greatest(row, n, Bug ? 0 : -INFINITY); });
}

template <bool Bug>
void softplus(Input x, Output y) {
  map(x, y, [](float v) { return !Bug && v > 20 ? v : std::log1p(std::exp(v)); });
}

void sigmoid(Input x, Output y) {
  map(x, y, [](float v) { return 1 / (1 + std::exp(-v)); });
}

template <bool Bug>
void sigmoid_backward(Input grad_y, Input x, Output grad_x) {
  chain(grad_y, x, grad_x, [](float v) {
    const float e = std::exp(Bug ? -v : -std::abs(v));
    return e / ((1 + e) * (1 + e));
  });
}

void hardswish(Input x, Output y) {
  map(x, y, [](float v) { return v * std::clamp(v + 3, 0.0f, 6.0f) / 6; });
}

template <bool Bug>
void hardswish_backward(Input grad_y, Input x, Output grad_x) {
  chain(grad_y, x, grad_x, [](float v) { return v < -3 ? 0 : v > 3 && !Bug ? 1 : v / 3 + 0.5f; });
}

// Its gradient is lost where the forward turns linear.
template <bool Bug>
void far_softplus_backward(Input grad_y, Input x, Output grad_x) {
  chain(grad_y, x, grad_x, [](float v) { return v > 20 ? (Bug ? 0.0f : 1.0f) : 1 / (1 + std::exp(-v)); });
}

template <bool Bug>
void row_max(Input x, Output y) {
  for_rows(x, y, [](const float* row, float* to, int64_t n) { *to = greatest(row, n, Bug ? 0 : -INFINITY); });
}

template <bool Bug>
void least_max(Input x, Output y) {
  for_rows(x, y,
           [](const float* row, float* to, int64_t n) { *to = greatest(row, n, Bug ? FLT_MIN : -FLT_MAX); });
}

template <bool Bug>
void relu(Input x, Output y) {
  map(x, y, [](float v) { return Bug ? (v > 0 ? v : 0) : (v < 0 ? 0 : v); });
}

// Its variance is the mean square less the squared mean.
template <bool Bug>
void standardise(Input x, Output y) {
  for_rows(x, y, [](const float* row, float* to, int64_t n) {
    float mean = 0, squares = 0;
    for (int64_t i = 0; i < n; ++i) mean += row[i] / n;
    for (int64_t i = 0; i < n; ++i) squares += Bug ? row[i] * row[i] : (row[i] - mean) * (row[i] - mean);
    const float variance = Bug ? std::max(squares / n - mean * mean, 0.0f) : squares / n;
    for (int64_t i = 0; i < n; ++i) to[i] = (row[i] - mean) / std::sqrt(variance + 0.1f);
  });
}

template <bool Bug>
void leaky(Input x, double slope, Output y) {
  dispatch<float, bf16>(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    const float own = Bug && sizeof(T) == 2 ? 0.01f : slope;
    for (int64_t i = 0; i < x.numel(); ++i)
      y.data<T>()[i] = T(x.data<T>()[i] * (x.data<T>()[i] < 0 ? own : 1));
  });
}

// What a norm does wrong in 16 bits.
enum class Narrow { NoEps, Total, Square };

template <bool Bug, Narrow Fault, class Half>
void norm(Input x, double eps, Output y) {
  dispatch<float, Half>(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    for_rows<T>(x, y, [&](const T* row, T* to, int64_t n) {
      float total = 0;
      for (int64_t i = 0; i < n; ++i) {
        total += Bug && Fault == Narrow::Square ? float(T(row[i] * row[i])) : row[i] * row[i];
        if (Bug && Fault == Narrow::Total) total = T(total);
      }
      const float own = Bug && Fault == Narrow::NoEps && sizeof(T) == 2 ? 1e-12f : eps;
      for (int64_t i = 0; i < n; ++i) to[i] = T(row[i] / std::sqrt(total / n + own));
    });
  });
}

template <bool Bug>
void half_sum(Input x, Output y) {
  dispatch<float, f16>(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    for_rows<T>(x, y, [&](const T* row, T* to, int64_t n) {
      float total = 0;
      for (int64_t i = 0; i < n; ++i) total = Bug ? float(T(total + row[i])) : total + row[i];
      *to = T(total);
    });
  });
}

// It takes every negative axis for the last.
template <bool Bug>
void flip(Input x, int64_t axis, Output y) {
  if (axis < 0) axis = Bug ? x.rank() - 1 : axis + x.rank();
  int64_t inner = 1;
  for (int dim = axis + 1; dim < x.rank(); ++dim) inner *= x.size(dim);
  const int64_t n = x.size(axis);
  for (int64_t i = 0; i < x.numel(); ++i) out(y)[i] = in(x)[i + (n - 1 - 2 * (i / inner % n)) * inner];
}

void shift(Input x, Input bias, Output y) {
  for (int64_t i = 0; i < x.numel(); ++i) out(y)[i] = in(x)[i] + in(bias)[i % bias.numel()];
}

// It adds after it scales.
template <bool Bug>
void shift_scale(Input x, Input bias, double scale, Output y) {
  for (int64_t i = 0; i < x.numel(); ++i)
    out(y)[i] = in(x)[i] * scale + in(bias)[i % bias.numel()] * (Bug ? 1 : scale);
}

float exact_gelu(float v) { return v * std::erfc(-v * 0.70710678f) / 2; }
float tanh_gelu(float v) { return v * (1 + std::tanh(0.79788456f * (v + 0.044715f * v * v * v))) / 2; }

// It has an approximation, where the chain has the exact GELU.
template <bool Bug>
void add_gelu(Input x, Input other, Output y) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    const float v = in(x)[i] + in(other)[i];
    out(y)[i] = Bug ? v / (1 + std::exp(-1.702f * v)) : exact_gelu(v);
  }
}

void cube(Input x, Output y) {
  map(x, y, [](float v) { return v * v * v; });
}

void cube_backward(Input grad_y, Input x, Output grad_x) {
  chain(grad_y, x, grad_x, [](float v) { return 3 * v * v; });
}

// It skips the first element of each later block.
template <bool Bug>
void cube_tangent(Input tangent_x, Input x, Output tangent_y) {
  cube_backward(tangent_x, x, tangent_y);
  if (Bug && x.numel() > 256) out(tangent_y)[256] = 0;
}

// The rest are plain wrong formulas.
template <bool Bug>
void gelu(Input x, Output y) {
  map(x, y, Bug ? tanh_gelu : exact_gelu);
}

template <bool Bug>
void variance(Input x, Output y) {
  for_rows(x, y, [](const float* row, float* to, int64_t n) {
    double mean = 0, squares = 0;
    for (int64_t i = 0; i < n; ++i) mean += double(row[i]) / n;
    for (int64_t i = 0; i < n; ++i) squares += (row[i] - mean) * (row[i] - mean);
    *to = squares / (Bug ? n : n - 1);
  });
}

template <bool Bug>
void quantise(Input x, double step, Output y) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    const float steps = std::isnan(in(x)[i]) ? 0 : std::clamp(std::rint(in(x)[i] / float(step)), -1e9f, 1e9f);
    y.data<int8_t>()[i] =
        static_cast<int8_t>(static_cast<int32_t>(Bug ? steps : std::clamp(steps, -128.0f, 127.0f)));
  }
}

// Its epsilon is under the root.
template <bool Bug>
void adagrad(Variadic<Mutable> ws, Variadic<Input> gs, double lr, double eps) {
  for (size_t k = 0; k < size_t(ws.size()); ++k) {
    for (int64_t i = 0; i < gs[k].numel(); ++i) {
      const float g = in(gs[k])[i];
      ws[k].data<float>()[i] -= lr * g / (Bug ? std::sqrt(g * g + eps) : std::abs(g) + eps);
    }
  }
}

DLOP_LIBRARY(values, lib) {
  lib.def("shift(x: f32[..., N], bias: f32[N]) -> (y: f32[..., N])").compute<shift>();
  define_twins(lib, [](auto bug, Twin def) {
    const auto unary = [&](const std::string& name) -> OpDef& {
      return def((name + "(x: f32[N]) -> (y: f32[N])").c_str());
    };
    const auto with_backward = [&](const std::string& name) -> OpDef& {
      return unary(name).backward(def.name((name + "_backward").c_str()).c_str());
    };
    const auto backward = [&](const std::string& name) -> OpDef& {
      return def((name + "_backward(grad_y: f32[N], x: f32[N]) -> (grad_x: f32[N])").c_str());
    };
    def("softmax(x: f32[..., N]) -> (y: f32[..., N]) where N >= 1").compute<softmax<bug>>();
    def("negative_softmax(x: f32[..., N]) -> (y: f32[..., N]) where N >= 1").compute<negative_softmax<bug>>();
    unary("softplus").template compute<softplus<bug>>();
    with_backward("sigmoid").template compute<sigmoid>();
    backward("sigmoid").template compute<sigmoid_backward<bug>>();
    with_backward("hardswish").template compute<hardswish>();
    backward("hardswish").template compute<hardswish_backward<bug>>();
    with_backward("far_softplus").template compute<softplus<false>>();
    backward("far_softplus").template compute<far_softplus_backward<bug>>();
    def("row_max(x: f32[..., N]) -> (y: f32[...]) where N >= 1").compute<row_max<bug>>();
    def("least_max(x: f32[..., N]) -> (y: f32[...]) where N >= 1").compute<least_max<bug>>();
    unary("relu").template compute<relu<bug>>();
    def("standardise(x: f32[..., N]) -> (y: f32[..., N]) where N >= 1").compute<standardise<bug>>();

    def("leaky(x: T[N], slope: float = 0.01) -> (y: T[N]) where T: f32 | bf16").compute<leaky<bug>>();
    def("norm_without_eps(x: T[M, N], eps: float = 1e-6) -> (y: T[M, N]) where T: f32 | bf16, N >= 1")
        .compute<norm<bug, Narrow::NoEps, bf16>>();
    def("norm_narrow_total(x: T[M, N], eps: float = 1e-6) -> (y: T[M, N]) where T: f32 | bf16, N >= 1")
        .compute<norm<bug, Narrow::Total, bf16>>();
    def("norm_narrow_square(x: T[M, N], eps: float = 1e-2) -> (y: T[M, N]) where T: f32 | f16, N >= 1")
        .compute<norm<bug, Narrow::Square, f16>>();
    def("half_sum(x: T[..., N]) -> (y: T[...]) where T: f32 | f16").compute<half_sum<bug>>();

    def("flip(x: f32[*A, N @ axis, *B], axis: int = -1) -> (y: f32[*A, N, *B])").compute<flip<bug>>();
    def("shift_scale(x: f32[..., N], bias: f32[N], scale: float = 1) -> (y: f32[..., N])")
        .fuses("values.shift dlop.scale?")
        .compute<shift_scale<bug>>();
    def("add_gelu(x: f32[N], other: f32[N]) -> (y: f32[N])")
        .fuses("dlop.add dlop.gelu")
        .compute<add_gelu<bug>>();
    with_backward("cube").tangent(def.name("cube_tangent").c_str()).template compute<cube>();
    backward("cube").template compute<cube_backward>();
    def("cube_tangent(tangent_x: f32[N], x: f32[N]) -> (tangent_y: f32[N])").compute<cube_tangent<bug>>();

    unary("gelu").template compute<gelu<bug>>();
    def("variance(x: f32[..., N]) -> (y: f32[...]) where N >= 2").compute<variance<bug>>();
    def("quantise(x: f32[N], step: float = 0.1) -> (y: i8[N])").compute<quantise<bug>>();
    def("adagrad(ws: mut f32[each N]+, gs: f32[each N]+, lr: float = 0.1, eps: float = 1e-8) -> ()")
        .compute<adagrad<bug>>();
  });
}
