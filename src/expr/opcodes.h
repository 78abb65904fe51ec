// What the host knows of each opcode, from the plugins' own table.
#pragma once

#include <dlop/plugin/body.h>

#include <string_view>

namespace dlop::impl::expr {

// Opcodes that only the host makes.
inline constexpr DlopOpcode kSize = 96;     // the length of the input `index`
inline constexpr DlopOpcode kPlace = 97;    // (row, range, length): zeros, but for the row at those positions
inline constexpr DlopOpcode kTake = 98;     // (input, position): its element, or 0 if that is out of range
inline constexpr DlopOpcode kChecked = 99;  // (value, index, length): the value, which that index gave

struct Opcode {
  enum class Form { kLeaf, kWhere, kPrefix, kInfix, kCall, kOfRows };
  Form form;
  const char* spelling;  // in C; a call's is for doubles
  int num_operands;
  DlopNodeType operand_type;  // `where` has a bool before these
  DlopNodeType type;
  int cost;                         // roughly, in vector additions on the CPU
  double (*value)(double, double);  // of an operator or a call, with 0 and 1 for bools
};

// Null if it is not an elementwise one that this host knows.
const Opcode* find_opcode(DlopOpcode opcode);
// Those of a body too.
const Opcode* find_any_opcode(DlopOpcode opcode);

// Of a node that is an operator, a call or a `where`.
inline double evaluate(const DlopNode& node, double a, double b, double c) {
  return node.opcode == DLOP_OPCODE_WHERE ? (a != 0 ? b : c) : find_opcode(node.opcode)->value(a, b);
}

// Refuses the node `at` unless its operands are earlier nodes, and fit `known`, which may be null.
void check_operands(const DlopNode* nodes, int32_t at, const Opcode* known);

}  // namespace dlop::impl::expr
