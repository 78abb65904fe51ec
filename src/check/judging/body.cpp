// Computes a generated op from the graph that it carries, in f64 and with the C library's scalar functions.
#include "check/judging/second_opinions.h"
#include "expr/elementwise.h"

namespace dlop::impl::check {

bool has_body(const Op& op) {
  return op.elementwise && std::ranges::all_of(expr::nodes_of(*op.elementwise), [](const DlopNode& node) {
           return expr::find_opcode(node.opcode) != nullptr;
         });
}

Tensors run_body(const Case& test, const Tensors& inputs) {
  const DlopElementwise& body = *test.checked->op.elementwise;
  const std::span nodes = expr::nodes_of(body);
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
    return expr::evaluate(node, operand(0), operand(1), operand(2));
  };
  for (int64_t at = 0, count = product(shape); at < count; ++at) {
    for (size_t index = 0; index < nodes.size(); ++index) values[index] = value_of(index, at);
    for (int i = 0; i < body.num_outputs; ++i) results[i]->set(at, values[body.results[i]]);
  }
  return results;
}

}  // namespace dlop::impl::check
