// The activations that are standard ops.
#pragma once

#include <dlop/plugin.hpp>
#include <dlop/plugin/activations.hpp>

namespace standard {

using Relu = dlop::detail::activation::Formula<DLOP_ACTIVATION_RELU>;
using Gelu = dlop::detail::activation::Formula<DLOP_ACTIVATION_GELU>;
using GeluTanh = dlop::detail::activation::Formula<DLOP_ACTIVATION_GELU_TANH>;
using Silu = dlop::detail::activation::Formula<DLOP_ACTIVATION_SILU>;

template <class Visit>
decltype(auto) visit_activation(dlop::Activation kind, Visit visit) {
  if (kind == dlop::Activation::relu) return visit(Relu());
  if (kind == dlop::Activation::gelu) return visit(Gelu());
  return kind == dlop::Activation::gelu_tanh ? visit(GeluTanh()) : visit(Silu());
}

}  // namespace standard
