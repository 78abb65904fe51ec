#include "expr/body.h"

#include <algorithm>

#include "base/error.h"

namespace dlop::impl::expr {

void Body::add_inputs(std::vector<Tensor> given) {
  inputs = std::move(given);
  for (int32_t i = 0; Tensor& input : inputs) {
    input.node = graph.input(i, input.is_row ? graph.size_of_input(i) : kNone, input.is_float);
    ++i;
  }
}

Id Body::add(const DlopNode* nodes, std::span<const Id> made) {
  const auto at = static_cast<int32_t>(made.size());
  DlopNode node = nodes[at];
  const Opcode* known = node.opcode < kSize ? find_any_opcode(node.opcode) : nullptr;
  check_operands(nodes, at, known);
  if (known == nullptr) fail(DLOP_UNSUPPORTED, "it has the opcode {}; install a newer dlop", node.opcode);
  if (node.opcode == DLOP_OPCODE_INPUT || node.opcode == DLOP_OPCODE_ATTR) {
    const bool is_input = node.opcode == DLOP_OPCODE_INPUT;
    if (node.index < 0 || node.index >= (is_input ? std::ssize(inputs) : num_attrs))
      refuse("node {} reads the {} {}, which the op lacks", at, known->spelling, node.index);
    if (is_input) return inputs[node.index].node;
  } else {
    node.index = 0;
  }
  if (node.opcode != DLOP_OPCODE_CONSTANT) node.constant = 0;
  for (Id& operand : node.operands) operand = operand < 0 ? kNone : made[operand];
  return graph.add(node);
}

void Body::set_outputs(std::vector<Tensor> given, std::span<const Id> results) {
  outputs = std::move(given);
  if (results.size() != outputs.size())
    refuse("it must return {} value(s), as its signature says; got {}", outputs.size(), results.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i].node = results[i];
    const bool is_row = outputs[i].is_row;
    if (graph[results[i]].is_row() != is_row) {
      refuse("'{}' must be a {}, as its signature says; got a {}", outputs[i].name, is_row ? "row" : "scalar",
             is_row ? "scalar" : "row");
    }
  }
  find_checks();
}

// Each node learns from its readers under which condition it reaches the results.
void Body::find_checks() {
  const Id size = graph.size();
  std::vector<bool> leads_to_index(size);
  for (Id at = 0; at < size; ++at) {
    leads_to_index[at] = graph[at].opcode == kChecked ||
                         std::ranges::any_of(graph[at].operands,
                                             [&](Id each) { return each != kNone && leads_to_index[each]; });
  }
  std::vector<Id> reached(size, kNone);
  const auto reach = [&](Id node, Condition when) {
    if (node == kNone || !leads_to_index[node]) return;
    reached[node] = (reached[node] == kNone ? when : graph.condition(reached[node]) || when).term_.node;
  };
  const Value zero = graph.value(graph.constant(0));
  for (const Tensor& output : outputs) reach(output.node, zero == 0);
  for (Id at = size - 1; at >= 0; --at) {
    if (reached[at] == kNone) continue;
    const Node node = graph[at];
    const auto [a, b, c] = node.operands;
    const Condition when = graph.condition(reached[at]);
    const auto if_first = [&](bool holds) {
      if (graph[a].is_row()) return when;
      return when && (holds ? graph.condition(a) : !graph.condition(a));
    };
    reach(a, when);
    if (node.opcode == DLOP_OPCODE_OWN_VJP) continue;
    const bool chooses = node.opcode == DLOP_OPCODE_WHERE || node.opcode == DLOP_OPCODE_AND;
    reach(b, chooses ? if_first(true) : node.opcode == DLOP_OPCODE_OR ? if_first(false) : when);
    reach(c, node.opcode == DLOP_OPCODE_WHERE ? if_first(false) : when);
    if (node.opcode != kChecked) continue;
    const Value index = graph.value(b), length = graph.value(c);
    checks.push_back(
        {(when && !(-length <= index && index < length && rint(index) == index)).term_.node, b, c});
  }
  std::ranges::reverse(checks);
}

std::vector<Id> Body::roots() const {
  std::vector<Id> all;
  for (const auto* tensors : {&inputs, &outputs}) {
    for (const Tensor& tensor : *tensors) all.push_back(tensor.node);
  }
  for (const Check& check : checks) all.insert(all.end(), {check.fails, check.index, check.length});
  return all;
}

void Body::renumber(const std::vector<Id>& copies) {
  for (auto* tensors : {&inputs, &outputs}) {
    for (Tensor& tensor : *tensors) tensor.node = tensor.node == kNone ? kNone : copies[tensor.node];
  }
  for (Check& check : checks) check = {copies[check.fails], copies[check.index], copies[check.length]};
}

bool Body::checks_data() const {
  return std::ranges::any_of(checks,
                             [&](const Check& check) { return graph[check.fails].level != Level::kUniform; });
}

std::vector<uint64_t> Body::only_for() const {
  std::vector<uint64_t> readers(inputs.size());
  uint64_t all = 0;
  for (size_t output = 0; output < outputs.size(); ++output) {
    const std::vector<bool> needed = graph.needed_by({&outputs[output].node, 1});
    for (size_t i = 0; i < inputs.size(); ++i) readers[i] |= uint64_t{needed[inputs[i].node]} << output;
    all |= uint64_t{1} << output;
  }
  std::vector<Id> checked;
  for (const Check& check : checks) checked.insert(checked.end(), {check.fails, check.index});
  const std::vector<bool> needed = graph.needed_by(checked);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (readers[i] == all || needed[inputs[i].node]) readers[i] = 0;
  }
  return readers;
}

bool Body::is_elementwise() const {
  const auto is_element = [](const Tensor& each) { return each.is_batched && each.is_float && !each.is_row; };
  for (Id at = 0; at < graph.size(); ++at) {
    if (graph[at].is_row()) return false;
  }
  return std::ranges::all_of(inputs, is_element) && std::ranges::all_of(outputs, is_element);
}

Body read_body(const DlopBody& given, std::vector<Tensor> inputs, std::vector<Tensor> outputs,
               int32_t num_attrs) {
  if (given.num_inputs != std::ssize(inputs) || given.num_attrs != num_attrs) {
    refuse("it must take {} input(s) and {} attribute(s), as its signature says; got {} and {}",
           inputs.size(), num_attrs, given.num_inputs, given.num_attrs);
  }
  if (given.num_nodes < 1 || given.num_nodes > DLOP_MAX_NODES || given.nodes == nullptr ||
      given.num_outputs < 1 || given.results == nullptr) {
    refuse("it must have results, and 1 to {} nodes", DLOP_MAX_NODES);
  }
  Body body;
  body.num_attrs = num_attrs;
  body.add_inputs(std::move(inputs));
  std::vector<Id> made, results;
  while (std::ssize(made) < given.num_nodes) made.push_back(body.add(given.nodes, made));
  for (const int32_t result : std::span(given.results, given.num_outputs)) {
    if (result < 0 || result >= given.num_nodes || given.nodes[result].type != DLOP_NODE_REAL)
      refuse("result {} must be a real node; got {}", results.size(), result);
    results.push_back(made[result]);
  }
  body.set_outputs(std::move(outputs), results);
  return body;
}

}  // namespace dlop::impl::expr
