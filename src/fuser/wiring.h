#pragma once

#include "fuser/graph.h"

namespace dlop::impl::fuser {

// What a plan knows of the values when it looks for fusions.
struct Demand {
  DLDevice device;
  std::vector<DLDataType> dtypes;  // `bits` is 0 if only a callback could tell
  std::vector<int32_t> readers;    // how many inputs of nodes, and results, are this value
};

// The values that `nodes` make and that something else needs.
std::vector<Value> needed_outside(std::span<const Node* const> nodes, const Demand& demand);

// The call of `op` that stands for a chain, by the rules in fusion.h. `links` has a node for each of the
// fusion's, and null for one that is missing. If there is no such call, it throws an Error that says why.
Node wire(const Op& op, const Fusion& fusion, std::span<const Node* const> links, const Demand& demand);

// Throws likewise unless the op of a node that `wire` made, and its fusion's predicate, take its attributes.
void check_attributes(const Node& node, const Demand& demand);

}  // namespace dlop::impl::fuser
