#include "fuser/plan.h"

#include <fmt/format.h>

#include <ranges>

#include "base/dtype.h"
#include "base/error.h"
#include "rules/dtypes.h"
#include "rules/wiring.h"

namespace dlop::impl::fuser {
namespace {

bool writes_an_input(const Node& node) {
  return std::ranges::any_of(node.op->parsed->inputs, [](auto& spec) { return spec.has(DLOP_PARAM_MUT); });
}

// The nodes whose results are read, given the `readers` that the pass's own results are. Adds their reads.
std::vector<const Node*> live_nodes(const std::vector<Node>& nodes, std::vector<int32_t>& readers) {
  std::vector<const Node*> live;
  for (const Node& node : std::views::reverse(nodes)) {
    bool needed = writes_an_input(node);
    for (size_t i = 0; i < node.outputs.size(); ++i) needed |= node.makes(i) && readers[node.outputs[i]] > 0;
    if (!needed) continue;
    live.push_back(&node);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.reads(i)) ++readers[node.inputs[i]];
    }
  }
  std::ranges::reverse(live);
  return live;
}

// The inputs that the op takes only for outputs that nothing reads.
std::vector<Value> unread_inputs(const Node& node, const std::vector<int32_t>& readers) {
  std::vector<uint64_t> reasons;
  try {
    reasons = rules::only_for(*node.op);
  } catch (const Error&) {
    rethrow_about(node.subject());
  }
  const auto is_needed = [&](uint64_t outputs) {
    for (; outputs != 0; outputs &= outputs - 1) {
      if (readers[node.outputs[std::countr_zero(outputs)]] != 0) return true;
    }
    return false;
  };
  std::vector<Value> unread;
  for (size_t input = 0; input < reasons.size(); ++input) {
    if (reasons[input] != 0 && node.reads(input) && node.gradient_of[input] == kAbsent &&
        !is_needed(reasons[input])) {
      unread.push_back(node.inputs[input]);
    }
  }
  return unread;
}

DLDataType output_dtype(const Node& node, const TensorSpec& output, const std::vector<DLDataType>& dtypes) {
  std::vector<DLDataType> given(node.inputs.size());
  std::ranges::transform(node.inputs, given.begin(),
                         [&](Value input) { return input == kAbsent ? DLDataType{} : dtypes[input]; });
  return rules::output_dtype(*node.op->parsed, output, node.attrs.data(), given);
}

std::vector<DLDataType> trace_dtypes(const Graph& graph, std::vector<DLDataType> dtypes) {
  dtypes.resize(graph.num_values);
  const auto follow = [&](const std::vector<Node>& nodes) {
    for (const Node& node : nodes) {
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.makes(i)) dtypes[node.outputs[i]] = output_dtype(node, node.output_spec(i), dtypes);
      }
    }
  };
  follow(graph.forward);
  for (const Gradient& seed : graph.seeds) dtypes[seed.value] = dtypes[seed.of];
  follow(graph.backward);
  return dtypes;
}

// Calls `visit(node, input)` for each input of a stage that a wanted gradient passes through. Integers carry
// none.
template <typename Visit>
void for_each_tracked(const Graph& graph, std::vector<uint8_t> tracked, const std::vector<DLDataType>& dtypes,
                      Visit visit) {
  tracked.resize(graph.num_values);
  const auto is_real = [&](Value value) {
    const DLDataType dtype = dtypes[value];
    return dtype.bits == 0 || (dtype.code != kDLInt && dtype.code != kDLUInt && dtype.code != kDLBool);
  };
  for (const Node& node : graph.forward) {
    for (int i = 0; i < node.op->num_inputs && std::ranges::any_of(node.outputs, is_real); ++i) {
      if (node.inputs[i] == kAbsent || tracked[node.inputs[i]] == 0) continue;
      visit(node, i);
      for (const Value output : node.outputs) tracked[output] = is_real(output);
    }
  }
}

// `wanted` has a bit for each input of each stage.
std::vector<Value> needless_values(const Graph& graph, const std::vector<uint64_t>& wanted) {
  std::vector<Value> values;
  for (const Node& node : graph.forward) {
    const uint64_t needless = rules::needless_outputs(*node.op, wanted[node.stage]);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if ((needless >> i & 1) != 0 && node.makes(i)) values.push_back(node.outputs[i]);
    }
  }
  return values;
}

Grouping group(std::span<const Node* const> nodes, const Matcher* matcher, const Demand& demand) {
  if (matcher != nullptr) return matcher->group(nodes, demand);
  Grouping grouping;
  for (const Node* node : nodes) grouping.groups.push_back({{node}});
  return grouping;
}

}  // namespace

Plan::Plan(const Graph& graph, const Matcher* matcher, Configuration given)
    : configuration(std::move(given)), results(graph.results) {
  const DLDevice device = configuration.device;
  for (const Node& node : graph.forward) {
    if (!node.only_views() && node.op->kernel_for(device.device_type) == nullptr)
      fail(DLOP_UNSUPPORTED, "{}: it has no kernel for {}", node.subject(), describe(device));
  }
  Demand& demand =
      demand_ = {device, trace_dtypes(graph, configuration.dtypes), std::vector<int32_t>(graph.num_values)};
  std::vector<uint64_t> wanted(graph.forward.size());
  for_each_tracked(graph, configuration.wanted, demand.dtypes, [&](const Node& node, int input) {
    wanted[node.stage] |= uint64_t{1} << input;
    const std::string why =
        rules::Wiring(*node.op, node.op->num_inputs, node.op->num_outputs).obstacle(input);
    if (obstacle.empty() && !why.empty()) obstacle = fmt::format("{}: {}", node.subject(), why);
  });
  omitted = needless_values(graph, wanted);

  for (Gradient& result : results) {
    if (configuration.wanted[result.of] == 0 || !obstacle.empty()) result.value = kAbsent;
    if (result.value != kAbsent) ++demand.readers[result.value];
  }
  const std::vector<const Node*> backward_nodes = live_nodes(graph.backward, demand.readers);
  backward = group(backward_nodes, matcher, demand);
  readers[1] = demand.readers;
  for (const Node* node : backward_nodes) {
    for (const Value unread : unread_inputs(*node, readers[1])) {
      if (--demand.readers[unread] == 0) blanks.push_back(unread);
    }
  }

  for (const Value value : omitted) demand.readers[value] = 0;
  for (Value value = 0; value < graph.num_values; ++value) {
    demand.readers[value] = value < std::ssize(graph.sources) && demand.readers[value] > 0;
    if (demand.readers[value] > 0) saved.push_back(value);
  }
  for (const Value output : graph.outputs) ++demand.readers[output];
  const std::vector<const Node*> forward_nodes = live_nodes(graph.forward, demand.readers);
  forward = group(forward_nodes, matcher, demand);
  readers[0] = demand.readers;
}

bool Plan::refresh_attributes() noexcept try {
  for (Grouping* grouping : {&forward, &backward}) {
    for (Group& group : grouping->groups) {
      if (!group.fused) continue;
      group.fused->refresh_attributes();
      if (group.fused->fusion != nullptr) check_attributes(*group.fused, demand_);
    }
  }
  return true;
} catch (const std::exception&) {
  return false;
}

}  // namespace dlop::impl::fuser
