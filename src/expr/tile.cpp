#include "expr/tile.h"

#include <algorithm>
#include <bit>

namespace dlop::impl::expr {

Tile::Tile(const Graph& graph, std::span<const Id> wanted, const std::function<Role(Id)>& role_of) {
  const auto unfilled = [&](Id node) {
    return graph[node].opcode == DLOP_OPCODE_FILL ? graph[node].operands[0] : node;
  };
  // Depth first, so that the order does not depend on what else the body computes.
  std::map<Id, int32_t> moved;
  std::vector<Id> constants, steps;
  std::vector<std::pair<Id, int>> path;
  for (const Id result : wanted) {
    for (path.emplace_back(unfilled(result), 0); !path.empty();) {
      const Id at = path.back().first;
      const int next = path.back().second++;
      const bool is_constant = graph[at].opcode == DLOP_OPCODE_CONSTANT;
      if (next == 0 && !moved.emplace(at, -1).second) {
        path.pop_back();
      } else if (next == 0 && (is_constant || role_of(at) != Role::kStep)) {
        (is_constant ? constants : role_of(at) == Role::kInput ? inputs : attrs).push_back(at);
        path.pop_back();
      } else if (next < 3 && graph[at].operands[next] != kNone) {
        path.emplace_back(unfilled(graph[at].operands[next]), 0);
      } else {
        steps.push_back(at);
        path.pop_back();
      }
    }
  }

  const auto add = [&](const DlopNode& node) {
    nodes.push_back(node);
    return static_cast<int32_t>(nodes.size() - 1);
  };
  const auto leaf = [&](DlopOpcode opcode, size_t index, double number) {
    return add({opcode, DLOP_NODE_REAL, {-1, -1, -1}, static_cast<int32_t>(index), number});
  };
  const auto is_bool = [&](Id node) { return graph[node].type == DLOP_NODE_BOOL; };
  for (size_t i = 0; i < inputs.size(); ++i) moved[inputs[i]] = leaf(DLOP_OPCODE_INPUT, i, 0);
  for (size_t i = 0; i < attrs.size(); ++i) moved[attrs[i]] = leaf(DLOP_OPCODE_ATTR, i, 0);
  for (const Id each : constants) moved[each] = leaf(DLOP_OPCODE_CONSTANT, 0, graph[each].constant);
  const int32_t zero = std::ranges::any_of(attrs, is_bool) ? leaf(DLOP_OPCODE_CONSTANT, 0, 0) : -1;
  first_step = static_cast<int32_t>(nodes.size());
  for (const Id each : attrs) {
    if (is_bool(each)) moved[each] = add({DLOP_OPCODE_LESS, DLOP_NODE_BOOL, {zero, moved[each], -1}});
  }
  for (const Id each : steps) {
    DlopNode node = graph[each];
    for (int32_t& operand : node.operands) operand = operand == kNone ? -1 : moved[unfilled(operand)];
    moved[each] = add(node);
  }
  for (const Id result : wanted) results.push_back(moved[unfilled(result)]);
}

DlopElementwise Tile::described() const {
  return {.struct_size = sizeof(DlopElementwise),
          .nodes = nodes.data(),
          .results = results.data(),
          .num_nodes = static_cast<int32_t>(nodes.size()),
          .num_inputs = static_cast<int32_t>(inputs.size()),
          .num_outputs = static_cast<int32_t>(results.size()),
          .num_attrs = static_cast<int32_t>(attrs.size())};
}

bool Tile::is(const DlopElementwise& other) const {
  const auto same = [](const DlopNode& a, const DlopNode& b) {
    return a.opcode == b.opcode && std::ranges::equal(a.operands, b.operands) && a.index == b.index &&
           std::bit_cast<uint64_t>(a.constant) == std::bit_cast<uint64_t>(b.constant);
  };
  return std::ranges::equal(nodes, std::span(other.nodes, other.num_nodes), same) &&
         std::ranges::equal(results, std::span(other.results, other.num_outputs));
}

}  // namespace dlop::impl::expr
