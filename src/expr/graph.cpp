#include "expr/graph.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace dlop::impl::expr {
namespace {

constexpr int kMaxDepth = 2500;  // of the steps that an index is taken through

DlopNode leaf(DlopOpcode opcode, int32_t index) {
  return {opcode, DLOP_NODE_REAL, {kNone, kNone, kNone}, index};
}

}  // namespace

Graph::Graph()
    : Recorder{
          [](Recorder& self, const DlopNode& node) { return static_cast<Graph&>(self).add_node(node); }} {}

Id Graph::make(DlopOpcode opcode, Id a, Id b, Id c) {
  return add_node({opcode, find_any_opcode(opcode)->type, {a, b, c}});
}

Id Graph::input(int32_t index, Id length, bool is_float) {
  return intern(leaf(DLOP_OPCODE_INPUT, index), length, is_float ? Level::kReal : Level::kExact);
}

Id Graph::size_of_input(int32_t index) { return intern(leaf(kSize, index), kNone, Level::kUniform); }

Id Graph::stretched(Id node, Id length) {
  return length == kNone || nodes_[node].is_row() ? node : make(DLOP_OPCODE_FILL, node, length);
}

Id Graph::intern(const DlopNode& node, Id length, Level level) {
  const auto [a, b, c] = node.operands;
  const auto [at, is_new] =
      known_.try_emplace({node.opcode, a, b, c, node.index, std::bit_cast<uint64_t>(node.constant)}, size());
  if (is_new) nodes_.push_back({node, length, level});
  return at->second;
}

Id Graph::add_node(DlopNode node) {
  const auto [a, b, c] = node.operands;
  const char* const name = find_any_opcode(node.opcode)->spelling;
  const auto length_of = [&](Id row) {
    if (!nodes_[row].is_row()) refuse("{} needs a row; got a scalar", name);
    return nodes_[row].length;
  };
  const auto need_size = [&](Id size) {
    if (nodes_[size].level != Level::kUniform)
      refuse("a length or a bound may depend only on lengths and attributes");
    return size;
  };
  const auto need_scalar = [&](Id scalar) {
    if (nodes_[scalar].is_row()) refuse("{} needs a scalar; got a row", name);
    return scalar;
  };
  switch (node.opcode) {
    case DLOP_OPCODE_ATTR:
    case DLOP_OPCODE_CONSTANT:
    case kSize:
      return intern(node, kNone, Level::kUniform);
    case DLOP_OPCODE_LENGTH:
      return length_of(a);
    case DLOP_OPCODE_SUM:
      if (const Id length = length_of(a); nodes_[a].opcode == DLOP_OPCODE_FILL)
        return id(where(value(length) == 0, 0, value(nodes_[a].operands[0]) * value(length)));
      return intern(node, kNone, Level::kReal);
    case DLOP_OPCODE_MAX:
      length_of(a);
      return intern(node, kNone, Level::kReal);
    case DLOP_OPCODE_FILL:
      node.type = nodes_[need_scalar(a)].type;
      return intern(node, need_size(b), Level::kReal);
    case DLOP_OPCODE_RANGE:
      need_size(a), need_size(b);
      return intern(node, need_size(c), Level::kReal);
    case DLOP_OPCODE_SLICE:
      length_of(a);
      return slice(a, b);
    case kPlace: {
      const Id placed = intern(node, c, Level::kReal);
      require_equal(length_of(a), length_of(b), placed);
      return placed;
    }
    case DLOP_OPCODE_CONCAT: {
      const Id length = make(DLOP_OPCODE_ADD, length_of(a), length_of(b));
      return intern(node, length, Level::kReal);
    }
    case DLOP_OPCODE_INDEX:
      length_of(a);
      return index(a, need_scalar(b));
    case kTake:
      return take(a, b);
    default:
      return add_elementwise(node);
  }
}

// A row that is one scalar throughout stays so, and is computed once.
Id Graph::add_elementwise(DlopNode node) {
  Id length = kNone;
  Level level = Level::kUniform;
  bool is_row = false;
  std::vector<Id> others;
  for (Id& operand : node.operands) {
    if (operand == kNone) continue;
    if (const Id own = nodes_[operand].length; own != kNone)
      length == kNone ? void(length = own) : others.push_back(own);
    if (nodes_[operand].opcode == DLOP_OPCODE_FILL) operand = nodes_[operand].operands[0];
    is_row |= nodes_[operand].is_row();
    level = std::max(level, nodes_[operand].level);
  }
  const auto [a, b, c] = node.operands;
  const auto is_one = [&](Id each) {
    return nodes_[each].opcode == DLOP_OPCODE_CONSTANT && nodes_[each].constant == 1;
  };
  Id made = kNone;
  if (node.opcode == DLOP_OPCODE_MULTIPLY && (is_one(a) || is_one(b))) made = is_one(a) ? b : a;
  if (node.opcode == DLOP_OPCODE_WHERE && b == c) made = b;
  if (node.opcode == DLOP_OPCODE_SEED) level = Level::kReal;
  if (made == kNone) made = intern(node, is_row ? length : kNone, is_row ? Level::kReal : level);
  made = stretched(made, length);
  for (const Id other : others) require_equal(length, other, made);
  return made;
}

Id Graph::slice(Id row, Id range) {
  if (nodes_[range].opcode != DLOP_OPCODE_RANGE) refuse("a slice needs a range");
  const Node whole = nodes_[row];
  const auto [start, step, length] = std::to_array(nodes_[range].operands);
  if (whole.opcode == DLOP_OPCODE_FILL) return make(DLOP_OPCODE_FILL, whole.operands[0], length);
  if (whole.opcode != DLOP_OPCODE_SLICE)
    return intern({DLOP_OPCODE_SLICE, DLOP_NODE_REAL, {row, range, kNone}}, length, Level::kReal);
  const Node outer = nodes_[whole.operands[1]];
  const Value apart = value(outer.operands[1]);
  const Id first = id(value(outer.operands[0]) + value(start) * apart);
  return slice(whole.operands[0], make(DLOP_OPCODE_RANGE, first, id(value(step) * apart), length));
}

Id Graph::index(Id row, Id position) {
  const Id length = nodes_[row].length;
  const Value given = value(position);
  const Id element = take(row, id(where(given < 0, given + value(length), given)));
  return make(kChecked, element, position, length);
}

// An element of a computed row is computed from elements of the inputs, so no pass is needed for it.
Id Graph::take(Id row, Id position, int depth) {
  if (row == kNone || !nodes_[row].is_row()) return row;
  if (const auto found = taken_.find({row, position}); found != taken_.end()) return found->second;
  if (depth > kMaxDepth) refuse("a row that is indexed may be made in {} steps at most", kMaxDepth);
  DlopNode node = nodes_[row];
  const auto [a, b, c] = std::to_array(node.operands);
  const Value at = value(position);
  const auto element = [&](Id of, Value there) { return value(take(of, id(there), depth + 1)); };
  Id made = kNone;
  if (node.opcode == DLOP_OPCODE_INPUT) {
    const Level level = std::max(nodes_[row].level, Level::kExact);
    made = intern({kTake, DLOP_NODE_REAL, {row, position, kNone}}, kNone, level);
  } else if (node.opcode == DLOP_OPCODE_FILL) {
    made = a;
  } else if (node.opcode == DLOP_OPCODE_RANGE) {
    made = id(value(a) + at * value(b));
  } else if (node.opcode == DLOP_OPCODE_SLICE) {
    made = id(element(a, element(b, at)));
  } else if (node.opcode == DLOP_OPCODE_CONCAT) {
    const Value first = value(nodes_[a].length);
    const Value in_first = element(a, at), in_second = element(b, at - first);
    made = id(where(at < first, in_first, in_second));
  } else {
    for (Id& operand : node.operands) operand = take(operand, position, depth + 1);
    made = add_elementwise(node);
  }
  return taken_[{row, position}] = made;
}

void Graph::require_equal(Id a, Id b, Id cause) {
  if (class_of(a) == class_of(b)) return;
  equalities_.push_back({a, b, cause});
  const auto [kept, dropped] = std::minmax({class_of(a), class_of(b)});
  merged_[dropped] = kept;
}

Id Graph::class_of(Id length) const {
  for (auto found = merged_.find(length); found != merged_.end(); found = merged_.find(length))
    length = found->second;
  return length;
}

std::vector<bool> Graph::needed_by(std::span<const Id> roots) const {
  std::vector<bool> needed(nodes_.size());
  for (const Id root : roots) {
    if (root != kNone) needed[root] = true;
  }
  for (Id at = size() - 1; at >= 0; --at) {
    const auto [a, b, c] = nodes_[at].operands;
    for (const Id each : {a, b, c, nodes_[at].length}) {
      if (needed[at] && each != kNone) needed[each] = true;
    }
  }
  return needed;
}

void Graph::copy(const Graph& from, std::span<const Id> roots, std::vector<Id>& copies) {
  const std::vector<bool> needed = from.needed_by(roots);
  for (Id at = 0; at < std::ssize(needed); ++at) {
    if (needed[at] && copies[at] == kNone) copies[at] = copy_one(from[at], copies);
  }
}

Id Graph::copy_one(Node node, const std::vector<Id>& copies) {
  for (Id& operand : node.operands) operand = operand == kNone ? kNone : copies[operand];
  const Id length = node.is_row() ? copies[node.length] : kNone;
  if (node.opcode == DLOP_OPCODE_INPUT) return input(node.index, length, node.level == Level::kReal);
  return stretched(add_node(node), length);
}

}  // namespace dlop::impl::expr
