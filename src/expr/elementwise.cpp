#include "expr/elementwise.h"

#include "base/error.h"
#include "base/sized.h"

namespace dlop::impl::expr {
namespace {

constexpr int kCallCost = 24;

void check_count(int32_t count, int32_t least, int32_t most, const char* what) {
  if (count < least || count > most) refuse("it must have {} to {} {}; got {}", least, most, what, count);
}

void check_node(const DlopElementwise& function, int32_t at) {
  const DlopNode& node = function.nodes[at];
  check_operands(function.nodes, at, find_opcode(node.opcode));
  if (node.opcode != DLOP_OPCODE_INPUT && node.opcode != DLOP_OPCODE_ATTR) return;
  const bool is_input = node.opcode == DLOP_OPCODE_INPUT;
  const int32_t count = is_input ? function.num_inputs : function.num_attrs;
  if (node.index < 0 || node.index >= count) {
    refuse("node {} reads {} {}, but there are {}", at, is_input ? "input" : "attribute", node.index, count);
  }
}

}  // namespace

DlopElementwise validated(const DlopElementwise* given) try {
  if (given == nullptr) refuse("it is null");
  const DlopElementwise function = read_sized(given);
  check_count(function.num_inputs, 1, kMaxOperands, "inputs");
  check_count(function.num_outputs, 1, kMaxOperands, "outputs");
  check_count(function.num_attrs, 0, kMaxOperands, "attributes");
  check_count(function.num_nodes, 1, DLOP_MAX_NODES, "nodes");
  if (function.loop_f32 == nullptr || function.loop_f64 == nullptr) refuse("it must have both loops");
  if (function.nodes == nullptr || function.results == nullptr) refuse("it must have nodes and results");
  for (int32_t i = 0; i < function.num_nodes; ++i) check_node(function, i);
  for (int32_t i = 0; i < function.num_outputs; ++i) {
    const int32_t result = function.results[i];
    if (result < 0 || result >= function.num_nodes || function.nodes[result].type != DLOP_NODE_REAL) {
      refuse("result {} must be a real node; got {}", i, result);
    }
  }
  return function;
} catch (const Error&) {
  rethrow_about("its elementwise function");
}

int64_t cost_of(const DlopElementwise& function) {
  int64_t cost = 2 * function.num_outputs;
  for (const DlopNode& node : nodes_of(function)) {
    const Opcode* known = find_opcode(node.opcode);
    cost += known != nullptr ? known->cost : kCallCost;
  }
  return cost;
}

}  // namespace dlop::impl::expr
