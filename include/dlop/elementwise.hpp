// Elementwise ops from one scalar function, in C++17. docs/elementwise.md is the reference.
#ifndef DLOP_ELEMENTWISE_HPP_
#define DLOP_ELEMENTWISE_HPP_

#include <dlop/plugin/elementwise/definition.hpp>
#include <dlop/plugin/elementwise/loops.hpp>

namespace dlop {

// Defines an op and its backward from a constexpr lambda that lies outside any function. `signature` names
// its parameters and results, as in "f(x, y, scale: float = 1) -> (a, b)"; a lone result needs no name.
template <const auto& Function>
OpDef& elementwise(Library& library, const char* signature) {
  using Forward = detail::Traced<Function>;
  return detail::define_elementwise(library, signature, detail::compiled<detail::Program<Forward>>(),
                                    detail::compiled<detail::Program<detail::Derived<Forward>>>());
}

// The same, with the author's own derivative. `Vjp` takes the inputs, each output's gradient and the
// attributes, and returns each input's gradient.
template <const auto& Function, const auto& Vjp>
OpDef& elementwise(Library& library, const char* signature) {
  using Forward = detail::Program<detail::Traced<Function>>;
  using Backward = detail::Program<detail::Traced<Vjp>>;
  static_assert(Backward::kInputs == Forward::kInputs + Forward::kOutputs &&
                    Backward::kAttrs == Forward::kAttrs && Backward::kOutputs == Forward::kInputs,
                "dlop: a vjp takes the inputs, each output's gradient and the attributes, and returns each "
                "input's gradient");
  return detail::define_elementwise(library, signature, detail::compiled<Forward>(),
                                    detail::compiled<Backward>());
}

}  // namespace dlop

#endif  // DLOP_ELEMENTWISE_HPP_
