// The graph of an elementwise function, as a plugin hands it over.
#pragma once

#include <dlop/plugin/elementwise.h>

#include <span>

#include "expr/opcodes.h"

namespace dlop::impl::expr {

inline constexpr int32_t kMaxOperands = 64;  // inputs, outputs or attributes

// A copy at this build's size. Refuses a function whose counts, operands or types do not fit together. The
// other functions of this folder take only what it has passed.
DlopElementwise validated(const DlopElementwise* given);

inline std::span<const DlopNode> nodes_of(const DlopElementwise& function) {
  return {function.nodes, static_cast<size_t>(function.num_nodes)};
}

// The work for one element, in the unit of Opcode::cost.
int64_t cost_of(const DlopElementwise& function);

}  // namespace dlop::impl::expr
