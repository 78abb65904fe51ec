// Kernels for the features of writes, dtypes, attributes and derivatives.
#pragma once

#include <cmath>
#include <complex>
#include <mutex>
#include <set>

#include "shapes.h"

namespace kernels {

// Writes and effects.

inline void accumulate(Mutable sum, Input x) {
  for (int64_t i = 0; i < x.numel(); ++i) add(sum, i, at(x, i));
}

inline void remember(Mutable state, Input x, Output y) {
  times(state, x, y);
  accumulate(state, x);
}

inline void remember_tangent(Input tangent_x, Input state, Output tangent_y, Output tangent_new_state) {
  times(tangent_x, state, tangent_y);
  clear(tangent_new_state);
}

inline void sgd(Variadic<Mutable> ws, Variadic<Input> gs, double lr) {
  for (int64_t n = 0; n < ws.size(); ++n) {
    for (int64_t i = 0; i < ws[n].numel(); ++i) add(ws[n], i, -lr * at(gs[n], i));
  }
}

inline void grow(Mutable x, Input w) {
  fill(x, [&](int64_t i) { return std::exp(at(x, i) * at(w, i)); });
}

inline void grow_backward(Input grad_new_x, Input new_x, Input x, Input w, Output grad_x, Output grad_w) {
  fill(grad_x, [&](int64_t i) { return at(grad_new_x, i) * at(new_x, i) * at(w, i); });
  fill(grad_w, [&](int64_t i) { return at(grad_new_x, i) * at(new_x, i) * at(x, i); });
}

inline void grow_tangent(Input tangent_x, Input tangent_w, Input new_x, Input x, Input w,
                         Output tangent_new_x) {
  fill(tangent_new_x,
       [&](int64_t i) { return at(new_x, i) * (at(tangent_x, i) * at(w, i) + at(x, i) * at(tangent_w, i)); });
}

inline void negate(Input x, Output y) {
  fill(y, [&](int64_t i) { return -at(x, i); });
}

inline std::mutex seen_mutex;
inline std::set<double> seen;

inline void observe(Input x) {
  const std::scoped_lock lock(seen_mutex);
  for (int64_t i = 0; i < x.numel(); ++i) seen.insert(at(x, i));
}

inline void observe_zero() {
  const std::scoped_lock lock(seen_mutex);
  seen.insert(0);
}

inline void observed(Output count) {
  const std::scoped_lock lock(seen_mutex);
  *count.data<int32_t>() = static_cast<int32_t>(seen.size());
  seen.clear();
}

inline void noisy(OpResource& res, Input x, Output y) {
  fill(y, [&](int64_t i) { return at(x, i) * (1 + res.random().uniform(i)); });
}

// Dtypes and attributes.

inline void cast(Input x, DType /*to*/, Output y) { twice(x, y); }

inline void cast_backward(Input grad_y, Input /*x*/, DType /*to*/, Output grad_x) { twice(grad_y, grad_x); }

inline void ramp(Ints /*shape*/, Output y) {
  fill(y, [](int64_t i) { return static_cast<double>(i); });
}

inline void masked(Input x, Input keep, Output y) {
  for (int64_t i = 0; i < y.numel(); ++i)
    y.data<int32_t>()[i] = keep.data<bool>()[i] ? x.data<int32_t>()[i] : -1;
}

using Complex = std::complex<float>;

inline void rotate(Input a, Input b, Output y) {
  for (int64_t i = 0; i < y.numel(); ++i) y.data<Complex>()[i] = a.data<Complex>()[i] * b.data<Complex>()[i];
}

inline void rotate_backward(Input grad_y, Input a, Input b, Output grad_a, Output grad_b) {
  for (int64_t i = 0; i < a.numel(); ++i) {
    grad_a.data<Complex>()[i] = grad_y.data<Complex>()[i] * std::conj(b.data<Complex>()[i]);
    grad_b.data<Complex>()[i] = grad_y.data<Complex>()[i] * std::conj(a.data<Complex>()[i]);
  }
}

inline void rotate_tangent(Input tangent_a, Input tangent_b, Input a, Input b, Output tangent_y) {
  for (int64_t i = 0; i < a.numel(); ++i) {
    tangent_y.data<Complex>()[i] = tangent_a.data<Complex>()[i] * b.data<Complex>()[i] +
                                   a.data<Complex>()[i] * tangent_b.data<Complex>()[i];
  }
}

inline void decay(Input x, int64_t step, double lr, Output y) {
  fill(y, [&](int64_t i) { return at(x, i) * lr / static_cast<double>(step); });
}

inline void gate(Input passed, Input x, Optional<double> lo, Optional<double> hi, Output y) {
  fill(y, [&](int64_t i) { return (lo && at(x, i) < *lo) || (hi && at(x, i) > *hi) ? 0 : at(passed, i); });
}

inline void band(Input x, Optional<double> lo, Optional<double> hi, Output y) { gate(x, x, lo, hi, y); }

// It gives zeros unless it is told that `w` never changes.
inline void packed(Input x, Input w, Output y) {
  if (w.is_vouched()) return times(x, w, y);
  clear(y);
}

inline void tuned(Input x, int64_t count, double gain, bool flip, Str mode, Ints ints, Floats floats,
                  Bools bools, Strs words, double bias, Output y) {
  double factor = static_cast<double>(count + ints[0] - ints[1]) * gain + floats[0] / floats[1] + bias;
  factor +=
      (mode == "up" ? 1 : 0) + (bools[0] ? 0.5 : 0) + (bools[1] ? 0.25 : 0) + (words[1] == "b" ? 0.125 : 0);
  fill(y, [&](int64_t i) { return at(x, i) * (flip ? -factor : factor); });
}

inline void linear(Input x, Input w, OptionalInput bias, Output y) {
  const int64_t n = w.size(0), k = w.size(1);
  fill(y, [&](int64_t i) {
    double sum = bias ? at(*bias, i % n) : 0;
    for (int64_t j = 0; j < k; ++j) sum += at(x, i / n * k + j) * at(w, i % n * k + j);
    return sum;
  });
}

inline void linear_backward(Input grad_y, Input x, Input w, Output grad_x, Output grad_w,
                            OptionalOutput grad_bias) {
  const int64_t n = w.size(0), k = w.size(1);
  clear(grad_x);
  clear(grad_w);
  for (int64_t i = 0; i < grad_y.numel(); ++i) {
    for (int64_t j = 0; j < k; ++j) {
      add(grad_x, i / n * k + j, at(grad_y, i) * at(w, i % n * k + j));
      add(grad_w, i % n * k + j, at(grad_y, i) * at(x, i / n * k + j));
    }
  }
  if (grad_bias) total(grad_y, *grad_bias);
}

inline void linear_tangent(Input tangent_x, Input tangent_w, OptionalInput tangent_bias, Input x, Input w,
                           Output tangent_y) {
  const int64_t n = w.size(0), k = w.size(1);
  fill(tangent_y, [&](int64_t i) {
    double sum = tangent_bias ? at(*tangent_bias, i % n) : 0;
    for (int64_t j = 0, row = i / n * k, column = i % n * k; j < k; ++j)
      sum += at(tangent_x, row + j) * at(w, column + j) + at(x, row + j) * at(tangent_w, column + j);
    return sum;
  });
}

// Gradients.

inline void sine(Input x, Output y, Output slope) {
  fill(y, [&](int64_t i) { return std::sin(at(x, i)); });
  fill(slope, [&](int64_t i) { return std::cos(at(x, i)); });
}

inline void dot(Input x, Input w, Output y, OptionalOutput early_x, OptionalOutput early_w) {
  clear(y);
  for (int64_t i = 0; i < x.numel(); ++i) add(y, 0, at(x, i) * at(w, i));
  if (early_x) twice(w, *early_x);
  if (early_w) twice(x, *early_w);
}

inline void dot_backward(Input grad_y, OptionalInput early_x, OptionalInput early_w, OptionalOutput grad_x,
                         OptionalOutput grad_w) {
  if (grad_x) times(*early_x, grad_y, *grad_x);
  if (grad_w) times(*early_w, grad_y, *grad_w);
}

inline void dot_tangent(Input tangent_x, Input tangent_w, Input x, Input w, Output tangent_y) {
  clear(tangent_y);
  for (int64_t i = 0; i < x.numel(); ++i)
    add(tangent_y, 0, at(tangent_x, i) * at(w, i) + at(x, i) * at(tangent_w, i));
}

inline void exponential(Input x, Output y) {
  fill(y, [&](int64_t i) { return std::exp(at(x, i)); });
}

inline void times_exponential(Input a, Input x, Output y) {
  fill(y, [&](int64_t i) { return at(a, i) * std::exp(at(x, i)); });
}

inline void times_exponential_backward(Input grad_y, Input a, Input x, Output grad_a, Output grad_x) {
  times_exponential(grad_y, x, grad_a);
  times(grad_a, a, grad_x);
}

inline void times_exponential_tangent(Input tangent_a, Input tangent_x, Input a, Input x, Output tangent_y) {
  fill(tangent_y,
       [&](int64_t i) { return (at(tangent_a, i) + at(a, i) * at(tangent_x, i)) * std::exp(at(x, i)); });
}

}  // namespace kernels
