// The elementwise part of a body, as a graph of its own.
#pragma once

#include <functional>

#include "expr/graph.h"

namespace dlop::impl::expr {

// Its nodes are its inputs, its attributes, its constants and then its steps, as a compiled loop needs them.
struct Tile {
  enum class Role { kStep, kInput, kAttribute };

  // `role_of` is asked about each node that the results need, but for constants.
  Tile(const Graph& graph, std::span<const Id> wanted, const std::function<Role(Id)>& role_of);

  // With no loops.
  DlopElementwise described() const;
  bool is(const DlopElementwise& other) const;

  std::vector<Id> inputs;  // the body's nodes
  std::vector<Id> attrs;
  std::vector<DlopNode> nodes;
  std::vector<int32_t> results;
  int32_t first_step = 0;
};

}  // namespace dlop::impl::expr
