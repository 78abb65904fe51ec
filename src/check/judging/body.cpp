// Computes a generated op from the graph that it carries, in f64 and with the C library's scalar functions.
#include <dlfcn.h>

#include "check/judging/second_opinions.h"
#include "codegen/graph.h"

namespace dlop::impl::check {
namespace {

// `function` is the C library's, for an opcode that is a call.
double evaluate(DlopOpcode opcode, void* function, int operands, double a, double b, double c) {
  switch (opcode) {
    case DLOP_OPCODE_WHERE:
      return a != 0 ? b : c;
    case DLOP_OPCODE_LESS:
      return a < b;
    case DLOP_OPCODE_LESS_EQUAL:
      return a <= b;
    case DLOP_OPCODE_EQUAL:
      return a == b;
    case DLOP_OPCODE_NOT:
      return a == 0;
    case DLOP_OPCODE_AND:
      return a != 0 && b != 0;
    case DLOP_OPCODE_OR:
      return a != 0 || b != 0;
    case DLOP_OPCODE_ADD:
      return a + b;
    case DLOP_OPCODE_SUBTRACT:
      return a - b;
    case DLOP_OPCODE_MULTIPLY:
      return a * b;
    case DLOP_OPCODE_DIVIDE:
      return a / b;
    case DLOP_OPCODE_NEGATE:
      return -a;
    default:
      if (function == nullptr) return NAN;
      return operands == 1 ? reinterpret_cast<double (*)(double)>(function)(a)
                           : reinterpret_cast<double (*)(double, double)>(function)(a, b);
  }
}

}  // namespace

bool has_body(const Op& op) {
  return op.elementwise && std::ranges::all_of(codegen::nodes_of(*op.elementwise), [](const DlopNode& node) {
           return codegen::find_opcode(node.opcode) != nullptr;
         });
}

Tensors run_body(const Case& test, const Tensors& inputs) {
  const DlopElementwise& body = *test.checked->op.elementwise;
  const std::span nodes = codegen::nodes_of(body);
  std::vector<void*> functions;
  for (const DlopNode& node : nodes) {
    const codegen::Opcode& known = *codegen::find_opcode(node.opcode);
    functions.push_back(known.form == codegen::Opcode::Form::kCall ? dlsym(RTLD_DEFAULT, known.spelling)
                                                                   : nullptr);
  }
  const Dims& shape = test.outputs[0]->dims;
  Tensors results(test.outputs.size() + inputs.size());
  for (int i = 0; i < body.num_outputs; ++i) results[i].emplace(Tensor{"", kF64, shape}).clear();

  std::vector<double> values(nodes.size());
  const auto value_of = [&](size_t index, int64_t at) {
    const DlopNode& node = nodes[index];
    if (node.opcode == DLOP_OPCODE_CONSTANT) return node.constant;
    if (node.opcode == DLOP_OPCODE_INPUT)
      return inputs[node.index]->get(broadcast_from(inputs[node.index]->shape, shape, at));
    if (node.opcode == DLOP_OPCODE_ATTR) {
      const Attr& attr = test.call.attrs[node.index];
      return attr.floats.empty() ? static_cast<double>(attr.ints.at(0)) : attr.floats[0];
    }
    const auto operand = [&](int i) { return node.operands[i] < 0 ? 0 : values[node.operands[i]]; };
    return evaluate(node.opcode, functions[index], node.operands[1] < 0 ? 1 : 2, operand(0), operand(1),
                    operand(2));
  };
  for (int64_t at = 0, count = product(shape); at < count; ++at) {
    for (size_t index = 0; index < nodes.size(); ++index) values[index] = value_of(index, at);
    for (int i = 0; i < body.num_outputs; ++i) results[i]->set(at, values[body.results[i]]);
  }
  return results;
}

}  // namespace dlop::impl::check
