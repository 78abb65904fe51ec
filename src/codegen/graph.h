// The graph of an elementwise function, as a plugin hands it over.
#pragma once

#include <dlop/plugin/elementwise.h>

#include <span>

namespace dlop::impl::codegen {

inline constexpr int32_t kMaxOperands = 64;  // inputs, outputs or attributes

struct Opcode {
  enum class Form { kLeaf, kWhere, kPrefix, kInfix, kCall };
  Form form;
  const char* spelling;  // in C; a call's is for doubles
  int num_operands;
  DlopNodeType operand_type;  // `where` has a bool before these
  DlopNodeType type;
  int cost;  // roughly, in vector additions on the CPU
};

// Null if this host does not know it.
const Opcode* find_opcode(DlopOpcode opcode);

// A copy at this build's size. Refuses a function whose counts, operands or types do not fit together. The
// other functions of this folder take only what it has passed.
DlopElementwise validated(const DlopElementwise* given);

inline std::span<const DlopNode> nodes_of(const DlopElementwise& function) {
  return {function.nodes, static_cast<size_t>(function.num_nodes)};
}

// The work for one element, in the unit of Opcode::cost.
int64_t cost_of(const DlopElementwise& function);

}  // namespace dlop::impl::codegen
