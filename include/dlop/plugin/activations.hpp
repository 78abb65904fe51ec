// The formula of each DlopActivation, for the helpers on every device and for the standard ops.
// IWYU pragma: private
#ifndef DLOP_PLUGIN_ACTIVATIONS_HPP_
#define DLOP_PLUGIN_ACTIVATIONS_HPP_

#include <lib_api.h>
#include <math.h>  // NOLINT(modernize-deprecated-headers): its overloads for float are global, as CUDA's are

#include <dlop/plugin/half.hpp>

namespace dlop::detail::activation {

// For a number. A dlop::Value or a vector finds its own functions by its type.
using ::erf, ::exp, ::tanh;

template <class V>
DLOP_HOST_DEVICE constexpr V where(bool condition, V then, V otherwise) {
  return condition ? then : otherwise;
}

// Each has `value(x)`, and `gradient(x, grad)`, which is `grad` times the slope at `x`. A NaN gives what it
// gives in PyTorch.
template <DlopActivation kWhich>
struct Formula;

template <>
struct Formula<DLOP_ACTIVATION_RELU> {
  template <class V>
  DLOP_HOST_DEVICE static constexpr V value(V x) {
    return where(x < V(0), V(0), x);
  }
  // The output serves as well as the input.
  template <class V>
  DLOP_HOST_DEVICE static constexpr V gradient(V x, V grad) {
    return where(x <= V(0), V(0), grad);
  }
};

template <>
struct Formula<DLOP_ACTIVATION_SIGMOID> {
  template <class V>
  DLOP_HOST_DEVICE static constexpr V value(V x) {
    return V(1) / (V(1) + exp(-x));
  }
  template <class V>
  DLOP_HOST_DEVICE static constexpr V gradient(V x, V grad) {
    const V y = value(x);
    return grad * (y * (V(1) - y));
  }
};

template <>
struct Formula<DLOP_ACTIVATION_TANH> {
  template <class V>
  DLOP_HOST_DEVICE static constexpr V value(V x) {
    return tanh(x);
  }
  template <class V>
  DLOP_HOST_DEVICE static constexpr V gradient(V x, V grad) {
    const V y = value(x);
    return grad * (V(1) - y * y);
  }
};

template <>
struct Formula<DLOP_ACTIVATION_SILU> {
  template <class V>
  DLOP_HOST_DEVICE static constexpr V value(V x) {
    return x / (V(1) + exp(-x));
  }
  template <class V>
  DLOP_HOST_DEVICE static constexpr V gradient(V x, V grad) {
    const V gate = Formula<DLOP_ACTIVATION_SIGMOID>::value(x);
    return grad * gate * (V(1) + x * (V(1) - gate));
  }
};

template <>
struct Formula<DLOP_ACTIVATION_GELU> {
  template <class V>
  DLOP_HOST_DEVICE static constexpr V value(V x) {
    return x * normal_cdf(x);
  }
  template <class V>
  DLOP_HOST_DEVICE static constexpr V gradient(V x, V grad) {
    return grad * (normal_cdf(x) + x * V(kDensityAtZero) * exp(V(-0.5) * x * x));
  }

 private:
  static constexpr double kRootOfHalf = 0.70710678118654752440;
  static constexpr double kDensityAtZero = 0.39894228040143267794;

  template <class V>
  DLOP_HOST_DEVICE static constexpr V normal_cdf(V x) {
    return V(0.5) + V(0.5) * erf(x * V(kRootOfHalf));
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2 u), which is cheaper and does not cancel.
template <>
struct Formula<DLOP_ACTIVATION_GELU_TANH> {
  template <class V>
  DLOP_HOST_DEVICE static constexpr V value(V x) {
    return x / (V(1) + odds_against(x));
  }
  template <class V>
  DLOP_HOST_DEVICE static constexpr V gradient(V x, V grad) {
    const V odds = odds_against(x);
    const V gate = V(1) / (V(1) + odds);
    // This is 1 - gate, which would cancel. It is NaN where the odds are infinite, and is then taken as 1.
    const V rest = odds * gate;
    // The factors that vanish come first, so that the cube of a large x does not overflow.
    const V bend = gate * where(rest < V(1), rest, V(1)) * x;
    return grad * (gate + bend * (V(kLinear) + V(3) * (V(kCubic) * x * x)));
  }

 private:
  static constexpr double kLinear = 1.59576912160573071176;  // 2 sqrt(2 / pi)
  static constexpr double kCubic = 0.044715 * kLinear;

  template <class V>
  DLOP_HOST_DEVICE static constexpr V odds_against(V x) {
    return exp(x * (V(-kLinear) - V(kCubic) * x * x));
  }
};

}  // namespace dlop::detail::activation

#endif  // DLOP_PLUGIN_ACTIVATIONS_HPP_
