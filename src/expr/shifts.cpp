// Follows what adding some t to one scalar does to each later node.
#include <algorithm>
#include <cmath>

#include "expr/derivative.h"

namespace dlop::impl::expr {
namespace {

struct Shift {
  enum Kind { kFixed, kAdds, kScales, kUnknown };  // by k t, and by exp(k t)
  Kind kind = kFixed;
  double k = 0;
  // k is multiplied by this node, or divided by it.
  Id factor = kNone;
  DlopOpcode by = 0;

  bool operator==(const Shift&) const = default;
};

constexpr Shift kUnknown{Shift::kUnknown};

// The sum or the difference of two amounts of this kind.
Shift joined(Shift a, Shift b, double sign, Shift::Kind kind) {
  if (b.kind == Shift::kFixed) return a.kind == kind ? a : kUnknown;
  if (a.kind == Shift::kFixed) a = {kind, 0, b.factor, b.by};
  if (a.kind != kind || b.kind != kind || a.factor != b.factor || a.by != b.by) return kUnknown;
  a.k += sign * b.k;
  return a.k == 0 ? Shift{} : a;
}

Shift after(const Graph& graph, const Node& node, const std::vector<Shift>& shifts) {
  const auto of = [&](Id operand) { return operand == kNone ? Shift{} : shifts[operand]; };
  Shift a = of(node.operands[0]), b = of(node.operands[1]);
  const Shift c = of(node.operands[2]);
  if (a == Shift{} && b == Shift{} && c == Shift{}) return {};
  const auto absorbs = [&](Id operand, Shift other) {
    const double number = graph[operand].constant;
    return graph[operand].opcode == DLOP_OPCODE_CONSTANT &&
           (other.kind == Shift::kScales ? number == 0 : std::isinf(number));
  };
  switch (node.opcode) {
    case DLOP_OPCODE_ADD:
    case DLOP_OPCODE_SUBTRACT:
      if (a.kind == Shift::kScales && a == b) return a;
      return joined(a, b, node.opcode == DLOP_OPCODE_ADD ? 1 : -1, Shift::kAdds);
    case DLOP_OPCODE_MULTIPLY:
    case DLOP_OPCODE_DIVIDE: {
      const bool multiplies = node.opcode == DLOP_OPCODE_MULTIPLY,
                 swaps = multiplies && b.kind == Shift::kAdds;
      if (swaps) std::swap(a, b);
      const Id factor = node.operands[swaps ? 0 : 1];
      if (a.kind != Shift::kAdds) return joined(a, b, multiplies ? 1 : -1, Shift::kScales);
      return b == Shift{} && a.factor == kNone && !graph[factor].is_row()
                 ? Shift{a.kind, a.k, factor, node.opcode}
                 : kUnknown;
    }
    case DLOP_OPCODE_NEGATE:
      return a.kind == Shift::kScales ? a : joined({}, a, -1, Shift::kAdds);
    case DLOP_OPCODE_EXP:
      return a.kind == Shift::kAdds ? Shift{Shift::kScales, a.k, a.factor, a.by} : kUnknown;
    case DLOP_OPCODE_LOG:
      return a.kind == Shift::kScales ? Shift{Shift::kAdds, a.k, a.factor, a.by} : kUnknown;
    case DLOP_OPCODE_SUM:
      return a.kind == Shift::kScales ? a : kUnknown;
    case DLOP_OPCODE_FILL:
    case DLOP_OPCODE_SLICE:
    case kChecked:
      return b == Shift{} ? a : kUnknown;
    case DLOP_OPCODE_WHERE:
      if (a != Shift{}) return kUnknown;
      return b == c || absorbs(node.operands[2], b) ? b : absorbs(node.operands[1], c) ? c : kUnknown;
    default:
      return kUnknown;
  }
}

}  // namespace

bool ignores_shifts(const Graph& graph, Id scalar, std::span<const Id> results) {
  std::vector<Shift> shifts(graph.size());
  shifts[scalar] = {Shift::kAdds, 1};
  for (Id at = scalar + 1; at < graph.size(); ++at) shifts[at] = after(graph, graph[at], shifts);
  return std::ranges::all_of(results, [&](Id result) { return shifts[result] == Shift{}; });
}

}  // namespace dlop::impl::expr
