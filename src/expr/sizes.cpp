#include "expr/sizes.h"

#include <fmt/format.h>

#include <cmath>

namespace dlop::impl::expr {
namespace {

constexpr double kLongest = 0x1p48;

bool is_whole(double number) { return std::abs(number) <= kLongest && number == std::trunc(number); }

double value_of(const Node& node, std::span<const int64_t> lengths, std::span<const double> attrs,
                const std::vector<double>& values) {
  if (node.opcode == DLOP_OPCODE_CONSTANT) return node.constant;
  if (node.opcode == DLOP_OPCODE_ATTR) return attrs[node.index];
  if (node.opcode == kSize) return static_cast<double>(lengths[node.index]);
  const auto operand = [&](int i) { return node.operands[i] == kNone ? 0 : values[node.operands[i]]; };
  return find_opcode(node.opcode) == nullptr ? operand(0)
                                             : evaluate(node, operand(0), operand(1), operand(2));
}

// Whether a range's positions lie within a row, and differ.
bool lies_within(const Node& range, double length, const std::vector<double>& values) {
  const double start = values[range.operands[0]], step = values[range.operands[1]],
               count = values[range.length];
  const double last = start + (count - 1) * step;
  return is_whole(start) && is_whole(step) && step != 0 &&
         (count == 0 || (std::min(start, last) >= 0 && std::max(start, last) < length));
}

}  // namespace

std::optional<Misfit> find_sizes(const Body& body, std::span<const int64_t> lengths,
                                 std::span<const double> attrs, std::vector<double>& values) {
  const Graph& graph = body.graph;
  values.resize(graph.size());
  for (Id at = 0; at < graph.size(); ++at) {
    const Node& node = graph[at];
    if (node.level == Level::kUniform) values[at] = value_of(node, lengths, attrs, values);
    if (node.opcode == DLOP_OPCODE_RANGE && values[node.operands[1]] == 0)
      return Misfit{"a step must not be 0", at};
    if (node.is_row() && (!is_whole(values[node.length]) || values[node.length] < 0))
      return Misfit{fmt::format("a row cannot have {} elements", values[node.length]), at};
    if (node.opcode != DLOP_OPCODE_SLICE && node.opcode != kPlace) continue;
    const double whole = values[node.opcode == kPlace ? node.length : graph[node.operands[0]].length];
    if (!lies_within(graph[node.operands[1]], whole, values))
      return Misfit{fmt::format("a slice of {} elements must have whole bounds within them", whole), at};
  }
  for (const auto& [a, b, cause] : graph.equalities()) {
    if (values[a] != values[b])
      return Misfit{fmt::format("it combines rows of {} and {} elements", values[a], values[b]), cause};
  }
  for (size_t i = 0; i < lengths.size(); ++i) {
    const Tensor& tensor = body.tensor(i);
    if (!tensor.is_row || lengths[i] < 0 || tensor.node == kNone) continue;
    if (const double own = values[graph[tensor.node].length]; own != static_cast<double>(lengths[i])) {
      return Misfit{fmt::format("'{}' must have {} elements, as its signature says; got {}", tensor.name,
                                lengths[i], own),
                    tensor.node};
    }
  }
  return std::nullopt;
}

int64_t longest_row(const Body& body, std::span<const double> values) {
  double longest = 0;
  for (Id at = 0; at < body.graph.size(); ++at) {
    if (body.graph[at].is_row()) longest = std::max(longest, values[body.graph[at].length]);
  }
  return static_cast<int64_t>(longest);
}

}  // namespace dlop::impl::expr
