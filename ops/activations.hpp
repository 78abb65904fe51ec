// Each activation and its gradient, written once for dlop::Value, which the elementwise layer traces, and for
// the numbers of a device's kernel.
#pragma once

#include <math.h>  // NOLINT(modernize-deprecated-headers): its overloads for float are global, as CUDA's are
#include <dlop/plugin.hpp>

namespace standard {

template <class V>
DLOP_HOST_DEVICE constexpr V where(bool condition, V then, V otherwise) {
  return condition ? then : otherwise;
}

template <class V>
DLOP_HOST_DEVICE constexpr V sigmoid(V x) {
  return V(1) / (V(1) + exp(-x));
}

// The comparisons let a NaN through.
struct Relu {
  template <class V>
  DLOP_HOST_DEVICE static constexpr V of(V x) {
    return where(x <= V(0), V(0), x);
  }
  // The input and the output serve equally well.
  template <class V>
  DLOP_HOST_DEVICE static constexpr V gradient(V y, V grad) {
    return where(y <= V(0), V(0), grad);
  }
};

struct Gelu {
  template <class V>
  DLOP_HOST_DEVICE static constexpr V of(V x) {
    return x * cumulative(x);
  }
  template <class V>
  DLOP_HOST_DEVICE static constexpr V gradient(V x, V grad) {
    return grad * (cumulative(x) + x * V(kDensityAtZero) * exp(V(-0.5) * x * x));
  }

 private:
  static constexpr double kRootOfHalf = 0.70710678118654752440;
  static constexpr double kDensityAtZero = 0.39894228040143267794;

  template <class V>
  DLOP_HOST_DEVICE static constexpr V cumulative(V x) {
    return V(0.5) + V(0.5) * erf(x * V(kRootOfHalf));
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2 u), which is cheaper and does not cancel.
struct GeluTanh {
  template <class V>
  DLOP_HOST_DEVICE static constexpr V of(V x) {
    return x / (V(1) + exp(x * (V(-kLinear) - V(kCubic) * x * x)));
  }
  template <class V>
  DLOP_HOST_DEVICE static constexpr V gradient(V x, V grad) {
    const V square = x * x;
    const V gate = sigmoid(x * (V(kLinear) + V(kCubic) * square));
    return grad * gate * (V(1) + (V(1) - gate) * x * (V(kLinear) + V(3 * kCubic) * square));
  }

 private:
  static constexpr double kLinear = 1.59576912160573071176;  // 2 sqrt(2 / pi)
  static constexpr double kCubic = 0.044715 * kLinear;
};

struct Silu {
  template <class V>
  DLOP_HOST_DEVICE static constexpr V of(V x) {
    return x / (V(1) + exp(-x));
  }
  template <class V>
  DLOP_HOST_DEVICE static constexpr V gradient(V x, V grad) {
    const V gate = sigmoid(x);
    return grad * gate * (V(1) + x * (V(1) - gate));
  }
};

template <class Visit>
decltype(auto) visit_activation(dlop::Activation kind, Visit visit) {
  if (kind == dlop::Activation::relu) return visit(Relu());
  if (kind == dlop::Activation::gelu) return visit(Gelu());
  return kind == dlop::Activation::gelu_tanh ? visit(GeluTanh()) : visit(Silu());
}

}  // namespace standard
