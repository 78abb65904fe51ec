#include "backend/cpu/interpreter.h"

#include <algorithm>
#include <array>
#include <dlop/plugin/elementwise/loops.hpp>

namespace dlop::impl::cpu {
namespace {

// The graph of one function of two inputs, of which it may ignore the second.
struct OneCall {
  explicit OneCall(DlopOpcode function)
      : nodes{{DLOP_OPCODE_INPUT, DLOP_NODE_REAL, {-1, -1, -1}, 0},
              {DLOP_OPCODE_INPUT, DLOP_NODE_REAL, {-1, -1, -1}, 1},
              {function, DLOP_NODE_REAL, {0, 1, -1}}} {}

  DlopNode nodes[3];
  int32_t result = 2;
  Interpreted loops{{.struct_size = sizeof(DlopElementwise),
                     .nodes = nodes,
                     .results = &result,
                     .num_nodes = 3,
                     .num_inputs = 2,
                     .num_outputs = 1}};
};

}  // namespace

Interpreted::Interpreted(const DlopElementwise& graph)
    : DlopElementwise(graph), steps_(std::make_unique<detail::Steps>(graph)) {
  loop_f32 = detail::widest_interpreter<float>();
  loop_f64 = detail::widest_interpreter<double>();
  context = steps_.get();
}

template <typename R>
R as_element(DlopOpcode function, R a, R b) {
  // Never destroyed, since a thread may still be computing when the process exits.
  static const auto calls = [] {
    std::array<const OneCall*, detail::kNumOpcodes> all{};
    for (DlopOpcode i = DLOP_OPCODE_ADD; i < detail::kNumOpcodes; ++i) all[i] = new OneCall(i);
    return all;
  }();
  R tiles[3][DLOP_TILE_STEP];
  std::ranges::fill(tiles[0], a);
  std::ranges::fill(tiles[1], b);
  const void* const inputs[] = {tiles[0], tiles[1]};
  void* const output = tiles[2];
  const Interpreted& loops = calls[function]->loops;
  (sizeof(R) == 4 ? loops.loop_f32 : loops.loop_f64)(loops.context, inputs, &output, nullptr, DLOP_TILE_STEP);
  return tiles[2][0];
}

template float as_element(DlopOpcode, float, float);
template double as_element(DlopOpcode, double, double);

}  // namespace dlop::impl::cpu
