// A graph as steps over tiles, for an interpreter. That serves a graph too long to be worth compiling, and
// one that the host has derived.
// IWYU pragma: private, include <dlop/elementwise.hpp>
#ifndef DLOP_PLUGIN_ELEMENTWISE_STEPS_HPP_
#define DLOP_PLUGIN_ELEMENTWISE_STEPS_HPP_

#include <dlop/plugin/elementwise/opcodes.hpp>

namespace dlop::detail {

// Beyond this, a compiler takes seconds, and its code is hardly faster than an interpreter.
constexpr bool is_worth_compiling(const DlopNode* nodes, int32_t size) {
  int cost = 0;
  for (int32_t i = 0; i < size; ++i) cost += facts_of(nodes[i].opcode).cost;
  return size <= 200 && cost <= 600;
}

class Steps {
 public:
  // Where a node's value lies: in an input, in one vector that stands for all, or in a tile of scratch.
  struct Place {
    enum Kind : int32_t { kArgument, kFixed, kTile } kind;
    int32_t index;
  };

  // `graph` is sound, and must outlast this.
  explicit Steps(const DlopElementwise& graph)
      : nodes(graph.nodes),
        results(graph.results),
        size(graph.num_nodes),
        outputs(graph.num_outputs),
        places(new Place[3 * static_cast<size_t>(size)]) {
    // The rest of the array holds each node's last reader, and a stack of the tiles that are free.
    Place* const last_reader = places + size;
    Place* const free_tiles = last_reader + size;
    int32_t num_free = 0;
    for (int32_t i = 0; i < size; ++i) {
      last_reader[i].index = -1;
      for (const int32_t operand : nodes[i].operands) {
        if (operand >= 0) last_reader[operand].index = i;
      }
    }
    for (int32_t i = 0; i < outputs; ++i) last_reader[results[i]].index = size;
    for (int32_t i = 0; i < size; ++i) {
      for (const int32_t operand : nodes[i].operands) {
        if (operand < 0 || last_reader[operand].index != i || places[operand].kind != Place::kTile) continue;
        free_tiles[num_free++] = places[operand];
        last_reader[operand].index = -1;
      }
      // An input that is a result is copied first, since an output may be its very array.
      if (nodes[i].opcode == DLOP_OPCODE_INPUT && last_reader[i].index != size) {
        places[i] = {Place::kArgument, nodes[i].index};
      } else if (nodes[i].opcode == DLOP_OPCODE_ATTR || nodes[i].opcode == DLOP_OPCODE_CONSTANT) {
        places[i] = {Place::kFixed, fixed++};
      } else {
        places[i] = num_free > 0 ? free_tiles[--num_free] : Place{Place::kTile, tiles++};
      }
    }
  }
  Steps(const Steps&) = delete;
  Steps& operator=(const Steps&) = delete;
  ~Steps() { delete[] places; }

  const DlopNode* const nodes;
  const int32_t* const results;
  const int32_t size;
  const int32_t outputs;
  Place* const places;  // for each node
  int32_t fixed = 0;
  int32_t tiles = 0;
};

}  // namespace dlop::detail

#endif  // DLOP_PLUGIN_ELEMENTWISE_STEPS_HPP_
