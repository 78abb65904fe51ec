// The graph of a body. Each node is a row or a scalar, and equal nodes are one.
#pragma once

#include <dlop/plugin/elementwise/rows.hpp>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "expr/opcodes.h"

namespace dlop::impl::expr {

using Id = int32_t;
inline constexpr Id kNone = -1;

// What a scalar depends on, which decides when and how it is computed. A row is kReal, unless it is an
// integer input.
enum class Level : uint8_t {
  kUniform,  // lengths and attributes: once for a call, in f64
  kExact,    // integer inputs too: for each row, in f64
  kReal      // float inputs or a reduction: in the type of the rows
};

struct Node : DlopNode {
  Id length = kNone;  // a uniform node, if it is a row
  Level level = Level::kUniform;

  bool is_row() const { return length != kNone; }
};

// Values record into it, so the plugins' functions and derivatives serve here too.
class Graph : public detail::Recorder {
 public:
  // Two lengths that a call must find equal, and the node that needs it.
  struct Equality {
    Id a;
    Id b;
    Id cause;
  };

  Graph();

  // Simplifies a node whose operands fit its opcode. Refuses a row where a scalar must be, and the reverse.
  Id make(DlopOpcode opcode, Id a, Id b = kNone, Id c = kNone);
  // `length` is kNone for a scalar.
  Id input(int32_t index, Id length, bool is_float);
  Id size_of_input(int32_t index);
  Id constant(double number) { return id(number); }

  Value value(Id node) { return Value(detail::Term{this, node}); }
  Condition condition(Id node) { return Condition(detail::Term{this, node}); }
  Id id(Value value) { return value.term_.on(*this); }
  // A scalar becomes a row of this length, unless that is kNone.
  Id stretched(Id node, Id length);

  // Makes here what `roots` need of `from`, which may be this graph. `copies` has an entry for each node
  // there. One that is not kNone stands for that node already.
  void copy(const Graph& from, std::span<const Id> roots, std::vector<Id>& copies);
  // The same for one node, whose operands have their copies.
  Id copy_one(Node node, const std::vector<Id>& copies);
  // For each node, whether `roots` need its value, or its length.
  std::vector<bool> needed_by(std::span<const Id> roots) const;

  const Node& operator[](Id node) const { return nodes_[node]; }
  Id size() const { return static_cast<Id>(nodes_.size()); }
  const std::vector<Equality>& equalities() const { return equalities_; }
  // The same node for all lengths that must be equal.
  Id class_of(Id length) const;

 private:
  Id add_node(DlopNode node);
  Id add_elementwise(DlopNode node);
  Id intern(const DlopNode& node, Id length, Level level);
  Id take(Id row, Id position, int depth = 0);
  Id index(Id row, Id position);
  Id slice(Id row, Id range);
  void require_equal(Id a, Id b, Id cause);

  std::vector<Node> nodes_;
  std::map<std::tuple<DlopOpcode, Id, Id, Id, int32_t, uint64_t>, Id> known_;
  std::map<std::pair<Id, Id>, Id> taken_;
  std::map<Id, Id> merged_;
  std::vector<Equality> equalities_;
};

}  // namespace dlop::impl::expr
