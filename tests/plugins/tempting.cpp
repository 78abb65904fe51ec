// Sound ops whose values look like faults: they overflow, saturate, quantise, drop NaNs, have windows, are
// ill-conditioned or random, or add by atomics. `dlop check` must fail none.
#include <dlop/plugin/philox.h>

#include <atomic>
#include <numeric>
#include <vector>

#include "faulty/twins.hpp"

template <class Function>
void map(const Input& x, const Output& y, Function function) {
  dispatch_float(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    for (int64_t i = 0; i < x.numel(); ++i) y.data<T>()[i] = T(function(Wide<T>(x.data<T>()[i]), i));
  });
}

// Gives `function` each row in the type that it computes in.
template <class Function>
void reduce(const Input& x, const Output& y, Function function) {
  dispatch_float(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    for_rows<T>(
        x, y, [&](const T* row, T* to, int64_t n) { *to = T(function(std::vector<Wide<T>>(row, row + n))); });
  });
}

constexpr auto kSum = [](const auto& row) { return std::accumulate(row.begin() + 1, row.end(), row[0]); };

void exponential(Input x, Output y) {
  map(x, y, [](auto v, int64_t) { return std::exp(v); });
}
void exponential_backward(Input grad_y, Input y, Output grad_x) {
  dispatch_float(y.dtype(), [&](auto zero) {
    map(grad_y, grad_x, [&](auto g, int64_t i) { return g * y.data<decltype(zero)>()[i]; });
  });
}
void scaled_exponential(Input x, Input w, Output y) {
  map(x, y, [&](auto v, int64_t i) { return in(w)[i] * std::exp(v); });
}
// Its domain ends beyond the usual values, and it does not say so.
void logarithm(Input x, Output y) {
  map(x, y, [](auto v, int64_t) { return std::log(v + 10); });
}
void greater(Input a, Input b, Output y) {
  map(a, y, [&](auto v, int64_t i) { return std::fmax(v, in(b)[i]); });
}
void saturate(Input x, Output y) {
  map(x, y, [](auto v, int64_t) { return v * v > 448 ? 448 : v * v; });
}
void cancelling(Input x, Output y) {
  map(x, y, [](auto v, int64_t) { return (std::exp(v) - 1) / v; });
}
void rope(Input x, Output y) {
  const int64_t d = x.size(1);
  map(x, y, [&](auto v, int64_t i) {
    const int64_t position = i / d;
    return v * std::cos(float(position) * std::pow(1e4f, -float(i % d) / d));
  });
}
void noisy(OpResource& res, Input x, Output y) {
  const int draw = x.dtype() == dtype_of<double>();
  map(x, y, [&](auto v, int64_t i) { return v + dlop_random_uniform(res.random(), i, draw); });
}
// It takes its dtype's epsilon.
void unit(Input x, Output y) {
  const double eps = x.dtype() == dtype_of<float>() ? 0x1p-23 : 0x1p-52;
  map(x, y, [&](auto v, int64_t) { return v / (std::abs(v) + eps); });
}

void product(Input x, Output y) {
  reduce(x, y, [](const auto& row) {
    return std::accumulate(row.begin() + 1, row.end(), row[0], std::multiplies());
  });
}
void reciprocal_sum(Input x, Output y) {
  reduce(x, y, [](const auto& row) { return 1 / kSum(row); });
}
void sign_of_sum(Input x, Output y) {
  reduce(x, y, [](const auto& row) { return kSum(row) > 0 ? 1 : kSum(row) < 0 ? -1 : kSum(row); });
}
void median(Input x, Output y) {
  reduce(x, y, [](auto row) {
    std::sort(row.begin(), row.end(),
              [](auto a, auto b) { return a < b || (std::isnan(b) && !std::isnan(a)); });
    return row[row.size() / 2];
  });
}
void relu_max(Input x, Output y) {
  reduce(x, y, [](const auto& row) {
    return std::accumulate(row.begin(), row.end(), 0.0, [](double a, double b) { return std::fmax(a, b); });
  });
}

// Of a tie it takes the last, where NumPy takes the first.
void argmax(Input x, Output y) {
  const int64_t n = x.size(-1);
  for (int64_t row = 0; row < y.numel(); ++row) {
    const bf16* values = x.data<bf16>() + row * n;
    int64_t& best = y.data<int64_t>()[row] = 0;
    for (int64_t i = 0; i < n; ++i) best = values[i] >= values[best] ? i : best;
  }
}

void block_quantise(Input x, Output y) {
  for (int64_t first = 0; first < x.numel(); first += 64) {
    const int64_t end = std::min(first + 64, x.numel());
    float largest = 1e-20f;
    for (int64_t i = first; i < end; ++i) largest = std::max(largest, std::abs(in(x)[i]));
    for (int64_t i = first; i < end; ++i) out(y)[i] = std::rint(in(x)[i] / (largest / 7)) * (largest / 7);
  }
}

void local_mean(Input x, int64_t radius, Output y) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    const int64_t first = std::max<int64_t>(i - radius, 0), end = std::min(i + radius + 1, x.numel());
    out(y)[i] = std::accumulate(in(x) + first, in(x) + end, 0.0f) / (end - first);
  }
}

void masked_sum(Input x, Input length, Output y) {
  *out(y) = std::accumulate(in(x), in(x) + std::clamp<int64_t>(*length.data<int64_t>(), 0, x.numel()), 0.0f);
}

void atomic_sum(OpResource& res, Input x, Output y) {
  std::atomic<float> total = 0;
  res.parallel_for(x.numel(), 256, [&](int64_t begin, int64_t end) {
    const float own = std::accumulate(in(x) + begin, in(x) + end, 0.0f);
    for (float seen = total; !total.compare_exchange_weak(seen, seen + own);) continue;
  });
  *out(y) = total;
}

void wrapping_square(Input x, Output y) {
  for (int64_t i = 0; i < x.numel(); ++i)
    y.data<int8_t>()[i] = static_cast<int8_t>(x.data<int8_t>()[i] * x.data<int8_t>()[i]);
}

// Its second loop reads what any range of its first has written, so it cannot run in part.
void reverse_twice(OpResource& res, Input x, Output y) {
  const int64_t n = x.numel();
  float* reversed = res.workspace<float>(n);
  res.parallel_for(n, 1 << 22, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) reversed[i] = in(x)[n - 1 - i];
  });
  res.parallel_for(n, 1 << 22, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) out(y)[i] = reversed[n - 1 - i];
  });
}

DLOP_LIBRARY(tempting, lib) {
  const auto def = [&](const char* name, const char* rest) -> OpDef& {
    return lib.def((std::string(name) + rest).c_str());
  };
  constexpr const char* kMap = "(x: T[...]) -> (y: T[...]) where T: f16 | bf16 | f32 | f64";
  constexpr const char* kReduce = "(x: T[..., N]) -> (y: T[...]) where T: f16 | bf16 | f32 | f64, N >= 1";
  def("exponential", kMap).compute<exponential>().backward("exponential_backward");
  lib.def(
         "exponential_backward(grad_y: T[...], y: T[...]) -> (grad_x: T[...]) where T: f16 | bf16 | f32 | "
         "f64")
      .compute<exponential_backward>();
  lib.def("scaled_exponential(x: f32[N], w: f32[N]) -> (y: f32[N])").compute<scaled_exponential>();
  def("logarithm", kMap).compute<logarithm>();
  lib.def("fmax(a: f32[N], b: f32[N]) -> (y: f32[N])").compute<greater>();
  def("saturate", kMap).compute<saturate>();
  def("cancelling", kMap).compute<cancelling>();
  lib.def("rope(x: T[S, D]) -> (y: T[S, D]) where T: f32 | bf16").compute<rope>();
  def("noisy", kMap).compute<noisy>().draws(2);
  lib.def("unit(x: T[...]) -> (y: T[...]) where T: f32 | f64").compute<unit>();
  def("product", kReduce).compute<product>();
  def("reciprocal_sum", kReduce).compute<reciprocal_sum>();
  def("sign_of_sum", kReduce).compute<sign_of_sum>();
  def("median", kReduce).compute<median>();
  def("relu_max", kReduce).compute<relu_max>();
  lib.def("argmax(x: bf16[..., N]) -> (y: i64[...]) where N >= 1").compute<argmax>();
  lib.def("block_quantise(x: f32[N]) -> (y: f32[N])").compute<block_quantise>();
  lib.def("local_mean(x: f32[N], radius: int = 64) -> (y: f32[N])").compute<local_mean>();
  lib.def("masked_sum(x: f32[N], length: i64[]) -> (y: f32[])").compute<masked_sum>();
  lib.def("atomic_sum(x: f32[N]) -> (y: f32[])").compute<atomic_sum>().waive("nondeterministic");
  lib.def("wrapping_square(x: i8[N]) -> (y: i8[N])").compute<wrapping_square>();
  lib.def("reverse_twice(x: f32[N]) -> (y: f32[N])").compute<reverse_twice>();
}
