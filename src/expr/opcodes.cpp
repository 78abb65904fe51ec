#include "expr/opcodes.h"

#include <array>
#include <cmath>
#include <dlop/plugin/elementwise/opcodes.hpp>

#include "base/error.h"

namespace dlop::impl::expr {
namespace {

using Form = Opcode::Form;
constexpr DlopNodeType kReal = DLOP_NODE_REAL;
constexpr DlopNodeType kBool = DLOP_NODE_BOOL;

constexpr auto kOpcodes = [] {
  std::array<Opcode, kChecked + 1> all{};
  // NOLINTBEGIN(bugprone-macro-parentheses)
#define DLOP_VALUE_(result) \
  []([[maybe_unused]] double a, [[maybe_unused]] double b) -> double { return result; }
#define DLOP_OF_ONE_(name, OPCODE, cost, ...) \
  all[DLOP_OPCODE_##OPCODE] = {Form::kCall, #name, 1, kReal, kReal, cost, DLOP_VALUE_(std::name(a))};
#define DLOP_OF_TWO_(name, OPCODE, cost, ...) \
  all[DLOP_OPCODE_##OPCODE] = {Form::kCall, #name, 2, kReal, kReal, cost, DLOP_VALUE_(std::name(a, b))};
#define DLOP_INFIX_(symbol, OPCODE, from, to, cost) \
  all[DLOP_OPCODE_##OPCODE] = {Form::kInfix, #symbol, 2, from, to, cost, DLOP_VALUE_(a symbol b)};
#define DLOP_OPERATOR_(symbol, OPCODE, cost, ...) DLOP_INFIX_(symbol, OPCODE, kReal, kReal, cost)
  DLOP_FUNCTIONS_OF_ONE_(DLOP_OF_ONE_)
  DLOP_FUNCTIONS_OF_TWO_(DLOP_OF_TWO_)
  DLOP_OPERATORS_(DLOP_OPERATOR_)
  DLOP_INFIX_(<, LESS, kReal, kBool, 1)
  DLOP_INFIX_(<=, LESS_EQUAL, kReal, kBool, 1)
  DLOP_INFIX_(==, EQUAL, kReal, kBool, 1)
  // NOLINTEND(bugprone-macro-parentheses)
  all[DLOP_OPCODE_AND] = {Form::kInfix, "&&", 2, kBool, kBool, 1, DLOP_VALUE_(a != 0 && b != 0)};
  all[DLOP_OPCODE_OR] = {Form::kInfix, "||", 2, kBool, kBool, 1, DLOP_VALUE_(a != 0 || b != 0)};
  all[DLOP_OPCODE_NOT] = {Form::kPrefix, "!", 1, kBool, kBool, 1, DLOP_VALUE_(a == 0)};
  all[DLOP_OPCODE_NEGATE] = {Form::kPrefix, "-", 1, kReal, kReal, 1, DLOP_VALUE_(-a)};
  all[DLOP_OPCODE_WHERE] = {Form::kWhere, "where", 3, kReal, kReal, 2};
  all[DLOP_OPCODE_INPUT] = {Form::kLeaf, "input", 0, kReal, kReal, 2};
  all[DLOP_OPCODE_ATTR] = {Form::kLeaf, "attribute", 0, kReal, kReal, 0};
  all[DLOP_OPCODE_CONSTANT] = {Form::kLeaf, "constant", 0, kReal, kReal, 0};

  const auto of_rows = [&](DlopOpcode opcode, const char* name, int operands) {
    all[opcode] = {Form::kOfRows, name, operands, kReal, kReal, 1};
  };
  of_rows(DLOP_OPCODE_LENGTH, "len", 1);
  of_rows(DLOP_OPCODE_SUM, "sum", 1);
  of_rows(DLOP_OPCODE_MAX, "max", 1);
  of_rows(DLOP_OPCODE_FILL, "full", 2);
  of_rows(DLOP_OPCODE_RANGE, "arange", 3);
  of_rows(DLOP_OPCODE_SLICE, "slice", 2);
  of_rows(DLOP_OPCODE_CONCAT, "concatenate", 2);
  of_rows(DLOP_OPCODE_INDEX, "index", 2);
  of_rows(DLOP_OPCODE_TIE, "tie", 2);
  of_rows(DLOP_OPCODE_OWN_VJP, "own_vjp", 3);
  of_rows(DLOP_OPCODE_SEED, "seed", 1);
  of_rows(DLOP_OPCODE_PULL, "pull", 3);
  of_rows(kSize, "size", 0);
  of_rows(kPlace, "place", 3);
  of_rows(kTake, "take", 2);
  of_rows(kChecked, "checked", 3);
  return all;
}();

}  // namespace

const Opcode* find_any_opcode(DlopOpcode opcode) {
  return opcode >= 0 && opcode < std::ssize(kOpcodes) && kOpcodes[opcode].spelling ? &kOpcodes[opcode]
                                                                                   : nullptr;
}

const Opcode* find_opcode(DlopOpcode opcode) {
  return opcode >= 0 && opcode < detail::kNumOpcodes ? &kOpcodes[opcode] : nullptr;
}

void check_operands(const DlopNode* nodes, int32_t at, const Opcode* known) {
  const DlopNode& node = nodes[at];
  if (node.opcode < 0) refuse("node {} has the opcode {}", at, node.opcode);
  for (const int32_t operand : node.operands) {
    if (operand < -1 || operand >= at) refuse("node {} must use only earlier nodes; got {}", at, operand);
  }
  if (known == nullptr) return;
  if (node.type != known->type) refuse("node {} must have the type {}; got {}", at, known->type, node.type);
  for (int i = 0; i < std::ssize(node.operands); ++i) {
    if ((node.operands[i] >= 0) != (i < known->num_operands)) {
      refuse("node {} must have {} operands", at, known->num_operands);
    }
    const DlopNodeType wanted = known->form == Form::kWhere && i == 0 ? kBool : known->operand_type;
    if (node.operands[i] >= 0 && nodes[node.operands[i]].type != wanted) {
      refuse("operand {} of node {} must be a {}", i, at, wanted == kBool ? "bool" : "real");
    }
  }
}

}  // namespace dlop::impl::expr
