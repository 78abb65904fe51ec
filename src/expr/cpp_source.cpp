#include "expr/cpp_source.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <dlop/plugin/elementwise/steps.hpp>

#include "expr/derivative.h"
#include "expr/schedule.h"

namespace dlop::impl::expr {
namespace {

constexpr size_t kMostLoops = 24;

std::string number(double value) {
  if (std::isfinite(value)) return fmt::format("{:a}", value);
  return std::isnan(value) ? "__builtin_nan(\"\")" : value > 0 ? "__builtin_inf()" : "-__builtin_inf()";
}

std::string listed(std::span<const DlopNode> nodes) {
  std::string text;
  for (const DlopNode& node : nodes) {
    text += fmt::format("      {{{}, {}, {{{}}}, {}, {}}},  // {}\n", node.opcode, node.type,
                        fmt::join(node.operands, ", "), node.index, number(node.constant),
                        find_any_opcode(node.opcode)->spelling);
  }
  return text;
}

void add_passes(const Body& body, const Variant& variant, std::vector<Pass>& passes) {
  for (const Stage& stage : Schedule(body, variant).stages) {
    for (const Pass& pass : stage.passes) {
      const DlopElementwise own = pass.tile.described();
      const bool has_work = !pass.tile.inputs.empty() && pass.tile.first_step < own.num_nodes;
      if (has_work && passes.size() < kMostLoops && own.num_outputs <= detail::kMaxParameters &&
          detail::is_worth_compiling(own.nodes, own.num_nodes) &&
          std::ranges::none_of(
              passes, [&](const Pass& known) { return known.tile.is(own) && known.uses == pass.uses; })) {
        passes.push_back(pass);
      }
    }
  }
}

// The gradients that are most often wanted together: all; those of the inputs with `...`; and the first
// alone.
std::vector<Pass> usual_passes(const Body& forward) {
  std::vector<Pass> passes;
  const Body backward = backward_of(forward);
  uint64_t shared = 0;
  for (size_t i = 0; i < backward.outputs.size(); ++i) shared |= uint64_t{backward.outputs[i].is_summed} << i;
  for (const bool keeps_rows : {true, false}) {
    add_passes(forward, {.keeps_rows = keeps_rows}, passes);
    for (const uint64_t unwanted : {uint64_t{0}, shared, ~uint64_t{1}})
      add_passes(backward, {0, unwanted, keeps_rows}, passes);
  }
  return passes;
}

}  // namespace

std::string cpp_source(std::span<const DlopNode> nodes, std::span<const int32_t> results,
                       const Body& forward) {
  std::string text = "#include <dlop/plugin/body.h>\n\n#include <dlop/elementwise.hpp>\n\nnamespace {\n\n",
              loops;
  const std::vector<Pass> passes = usual_passes(forward);
  for (size_t i = 0; const Pass& pass : passes) {
    const Tile& tile = pass.tile;
    text += fmt::format(
        "struct Pass{} {{\n  static constexpr int kInputs = {}, kOutputs = {}, kAttrs = {};\n"
        "  static constexpr DlopUse kUses[] = {{{}}};\n"
        "  static constexpr dlop::detail::Graph<{}> kGraph{{{{\n{}  }}, {{{}}}, {}, {}}};\n}};\n\n",
        i, tile.inputs.size(), tile.results.size(), tile.attrs.size(), fmt::join(pass.uses, ", "),
        tile.nodes.size(), listed(tile.nodes), fmt::join(tile.results, ", "), tile.first_step,
        tile.nodes.size());
    loops += fmt::format("      dlop::detail::compiled_pass<Pass{}>(),\n", i++);
  }
  return text +
         fmt::format(
             "const DlopBody& body() {{\n  static const DlopNode nodes[] = {{\n{}  }};\n"
             "  static const int32_t results[] = {{{}}};\n  static const DlopPass* const passes[] = {{\n{}   "
             "   nullptr}};\n"
             "  static const DlopBody whole{{sizeof whole, nodes, results, {}, {}, {}, {}, passes, {}}};\n"
             "  return whole;\n}}\n\n}}  // namespace\n",
             listed(nodes), fmt::join(results, ", "), loops, nodes.size(), forward.inputs.size(),
             results.size(), forward.num_attrs, passes.size());
}

}  // namespace dlop::impl::expr
