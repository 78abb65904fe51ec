#include "codegen/graph.h"

#include <array>

#include "base/error.h"
#include "base/sized.h"

namespace dlop::impl::codegen {
namespace {

using Form = Opcode::Form;
constexpr DlopNodeType kReal = DLOP_NODE_REAL;
constexpr DlopNodeType kBool = DLOP_NODE_BOOL;
constexpr int kCallCost = 24;

constexpr Opcode leaf(int cost) { return {Form::kLeaf, "", 0, kReal, kReal, cost}; }
constexpr Opcode infix(const char* spelling, DlopNodeType from, DlopNodeType to, int cost = 1) {
  return {Form::kInfix, spelling, 2, from, to, cost};
}
constexpr Opcode call(const char* name, int operands = 1, int cost = kCallCost) {
  return {Form::kCall, name, operands, kReal, kReal, cost};
}

// In the order of their values.
// clang-format off
constexpr std::array kOpcodes{
    leaf(2), leaf(0), leaf(0),
    Opcode{Form::kWhere, "", 3, kReal, kReal, 2},
    infix("<", kReal, kBool), infix("<=", kReal, kBool), infix("==", kReal, kBool),
    Opcode{Form::kPrefix, "!", 1, kBool, kBool, 1}, infix("&&", kBool, kBool), infix("||", kBool, kBool),
    infix("+", kReal, kReal), infix("-", kReal, kReal), infix("*", kReal, kReal), infix("/", kReal, kReal, 4),
    call("fmod", 2, 200), call("copysign", 2, 1), call("pow", 2, 100), call("atan2", 2), call("hypot", 2),
    Opcode{Form::kPrefix, "-", 1, kReal, kReal, 1}, call("fabs", 1, 1),
    call("rint", 1, 1), call("floor", 1, 1), call("ceil", 1, 1), call("trunc", 1, 1),
    call("sqrt", 1, 6), call("cbrt"),
    call("exp"), call("exp2"), call("expm1"), call("log"), call("log2"), call("log10"), call("log1p"),
    call("sin"), call("cos"), call("tan"), call("asin"), call("acos"), call("atan"),
    call("sinh"), call("cosh"), call("tanh"), call("asinh"), call("acosh"), call("atanh"),
    call("erf"), call("erfc")};
// clang-format on
static_assert(kOpcodes.size() == DLOP_OPCODE_ERFC + 1);

void check_count(int32_t count, int32_t least, int32_t most, const char* what) {
  if (count < least || count > most) refuse("it must have {} to {} {}; got {}", least, most, what, count);
}

void check_node(const DlopElementwise& function, int32_t at) {
  const DlopNode& node = function.nodes[at];
  if (node.opcode < 0) refuse("node {} has the opcode {}", at, node.opcode);
  for (const int32_t operand : node.operands) {
    if (operand < -1 || operand >= at) refuse("node {} must use only earlier nodes; got {}", at, operand);
  }
  const Opcode* known = find_opcode(node.opcode);
  if (known == nullptr) return;
  if (node.type != known->type) refuse("node {} must have the type {}; got {}", at, known->type, node.type);
  for (int i = 0; i < std::ssize(node.operands); ++i) {
    if ((node.operands[i] >= 0) != (i < known->num_operands)) {
      refuse("node {} must have {} operands", at, known->num_operands);
    }
    const DlopNodeType wanted = known->form == Form::kWhere && i == 0 ? kBool : known->operand_type;
    if (node.operands[i] >= 0 && function.nodes[node.operands[i]].type != wanted) {
      refuse("operand {} of node {} must be a {}", i, at, wanted == kBool ? "bool" : "real");
    }
  }
  if (node.opcode != DLOP_OPCODE_INPUT && node.opcode != DLOP_OPCODE_ATTR) return;
  const bool is_input = node.opcode == DLOP_OPCODE_INPUT;
  const int32_t count = is_input ? function.num_inputs : function.num_attrs;
  if (node.index < 0 || node.index >= count) {
    refuse("node {} reads {} {}, but there are {}", at, is_input ? "input" : "attribute", node.index, count);
  }
}

}  // namespace

const Opcode* find_opcode(DlopOpcode opcode) {
  return opcode >= 0 && opcode < std::ssize(kOpcodes) ? &kOpcodes[opcode] : nullptr;
}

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
    if (result < 0 || result >= function.num_nodes || function.nodes[result].type != kReal) {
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

}  // namespace dlop::impl::codegen
