// The formula of each DlopActivation, for the helpers on every device and for the standard ops.
// IWYU pragma: private
#ifndef DLOP_PLUGIN_ACTIVATIONS_HPP_
#define DLOP_PLUGIN_ACTIVATIONS_HPP_

#include <lib_api.h>
#include <math.h>  // NOLINT(modernize-deprecated-headers): its overloads for float are global, as CUDA's are

#include <dlop/plugin/half.hpp>

namespace dlop::detail::activation {

// The math functions that go with a number type: the C library's or CUDA's for a float, and those that record
// a graph for a dlop::Value. A caller with faster ones passes its own struct as `Math`.
struct DefaultMath {
  template <class V>
  DLOP_HOST_DEVICE static constexpr V exp(V x) {
    using ::exp;
    return exp(x);
  }
  template <class V>
  DLOP_HOST_DEVICE static constexpr V erf(V x) {
    using ::erf;
    return erf(x);
  }
  template <class V>
  DLOP_HOST_DEVICE static constexpr V tanh(V x) {
    using ::tanh;
    return tanh(x);
  }
};

template <class V>
DLOP_HOST_DEVICE constexpr V where(bool condition, V then, V otherwise) {
  return condition ? then : otherwise;
}

// Each has `value(x)`, and `gradient(x, grad)`, which is `grad` times the slope at `x`. A NaN gives what it
// gives in PyTorch.
template <DlopActivation kWhich, class Math = DefaultMath>
struct Formula;

template <class Math>
struct Formula<DLOP_ACTIVATION_RELU, Math> {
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

template <class Math>
struct Formula<DLOP_ACTIVATION_SIGMOID, Math> {
  template <class V>
  DLOP_HOST_DEVICE static constexpr V value(V x) {
    return V(1) / (V(1) + Math::exp(-x));
  }
  template <class V>
  DLOP_HOST_DEVICE static constexpr V gradient(V x, V grad) {
    const V y = value(x);
    return grad * (y * (V(1) - y));
  }
};

template <class Math>
struct Formula<DLOP_ACTIVATION_TANH, Math> {
  template <class V>
  DLOP_HOST_DEVICE static constexpr V value(V x) {
    return Math::tanh(x);
  }
  template <class V>
  DLOP_HOST_DEVICE static constexpr V gradient(V x, V grad) {
    const V y = value(x);
    return grad * (V(1) - y * y);
  }
};

template <class Math>
struct Formula<DLOP_ACTIVATION_SILU, Math> {
  template <class V>
  DLOP_HOST_DEVICE static constexpr V value(V x) {
    return x / (V(1) + Math::exp(-x));
  }
  template <class V>
  DLOP_HOST_DEVICE static constexpr V gradient(V x, V grad) {
    const V gate = Formula<DLOP_ACTIVATION_SIGMOID, Math>::value(x);
    return grad * gate * (V(1) + x * (V(1) - gate));
  }
};

template <class Math>
struct Formula<DLOP_ACTIVATION_GELU, Math> {
  template <class V>
  DLOP_HOST_DEVICE static constexpr V value(V x) {
    return x * normal_cdf(x);
  }
  template <class V>
  DLOP_HOST_DEVICE static constexpr V gradient(V x, V grad) {
    return grad * (normal_cdf(x) + x * V(kDensityAtZero) * Math::exp(V(-0.5) * x * x));
  }

 private:
  static constexpr double kRootOfHalf = 0.70710678118654752440;
  static constexpr double kDensityAtZero = 0.39894228040143267794;

  template <class V>
  DLOP_HOST_DEVICE static constexpr V normal_cdf(V x) {
    return V(0.5) + V(0.5) * Math::erf(x * V(kRootOfHalf));
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2 u), which is cheaper and does not cancel.
template <class Math>
struct Formula<DLOP_ACTIVATION_GELU_TANH, Math> {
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
    return Math::exp(x * (V(-kLinear) - V(kCubic) * x * x));
  }
};

}  // namespace dlop::detail::activation

#endif  // DLOP_PLUGIN_ACTIVATIONS_HPP_
