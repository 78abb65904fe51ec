#include "fuser/elementwise_run.h"

#include <fmt/format.h>

#include <map>
#include <ranges>

#include "expr/elementwise.h"

namespace dlop::impl::fuser {
namespace {

constexpr int64_t kScratchBytes = 16384;
constexpr int64_t kLongestTile = 1024;
static_assert(kScratchBytes >= 2 * expr::kMaxOperands * DLOP_TILE_STEP * sizeof(double));

constexpr DlopLibrary kLibrary{.struct_size = sizeof(DlopLibrary), .name = "dlop"};

int32_t position(const std::vector<Value>& values, Value value) {
  const auto found = std::ranges::find(values, value);
  return found == values.end() ? -1 : static_cast<int32_t>(found - values.begin());
}

DlopStatus compute(const DlopCall* call) {
  const auto* service = static_cast<const DlopElementwiseService*>(
      call->resource->extension(call->resource, DLOP_ELEMENTWISE, DLOP_ELEMENTWISE_VERSION));
  return service->run(call, static_cast<const DlopElementwise*>(call->context));
}

}  // namespace

size_t ElementwiseRun::length(std::span<const Node* const> nodes, DLDevice device) {
  DlopElementwise total{};
  size_t count = 0;
  for (; count < nodes.size(); ++count) {
    const Node& node = *nodes[count];
    if (!node.op->elementwise || node.op->draws > 0 || node.op->kernel_for(device.device_type) == nullptr)
      break;
    const auto inputs_from = [&](const Node* maker) {
      return std::ranges::count_if(node.inputs,
                                   [&](Value input) { return position(maker->outputs, input) >= 0; });
    };
    // Scratch holds the results of two members, so each reads from the one before it and no earlier.
    if (count > 0 &&
        (inputs_from(nodes[count - 1]) == 0 || std::ranges::any_of(nodes.first(count - 1), inputs_from)))
      break;
    const DlopElementwise& function = *node.op->elementwise;
    total.num_inputs += function.num_inputs - (count > 0);
    total.num_outputs += function.num_outputs;
    total.num_attrs += function.num_attrs;
    total.num_nodes += function.num_nodes;
    if (std::max({total.num_inputs, total.num_outputs, total.num_attrs}) > expr::kMaxOperands ||
        total.num_nodes > DLOP_MAX_NODES) {
      break;
    }
  }
  return count;
}

ElementwiseRun::ElementwiseRun(std::span<const Node* const> nodes, const Demand& demand)
    : node_{.outputs = needed_outside(nodes, demand), .stage = nodes[0]->stage} {
  place_operands(nodes);
  join_graphs(nodes);
  function_ = {.struct_size = sizeof function_,
               .loop_f32 = loop<float>,
               .loop_f64 = loop<double>,
               .context = this,
               .nodes = graph_.data(),
               .results = results_.data(),
               .num_nodes = static_cast<int32_t>(graph_.size()),
               .num_inputs = static_cast<int32_t>(node_.inputs.size()),
               .num_outputs = static_cast<int32_t>(node_.outputs.size()),
               .num_attrs = static_cast<int32_t>(node_.attrs.size())};
  const DlopKernel kernel{sizeof kernel, DLOP_ANY_DEVICE, compute, &function_};
  const std::string text = signature(nodes);
  op_ = std::make_unique<Op>(kLibrary, DlopOpDef{.struct_size = sizeof(DlopOpDef),
                                                 .signature = text.c_str(),
                                                 .kernels = &kernel,
                                                 .num_kernels = 1,
                                                 .flags = DLOP_OP_STRIDED});
  node_.op = op_.get();
}

void ElementwiseRun::place_operands(std::span<const Node* const> nodes) {
  std::map<Value, Place> places;
  for (const Node* node : nodes) {
    const int32_t bank = static_cast<int32_t>(members_.size() % 2);
    Member& member =
        members_.emplace_back(Member{&*node->op->elementwise, {}, static_cast<int32_t>(node_.attrs.size())});
    for (const DlopAttr* origin : node->origins) node_.add_attribute(*origin, nullptr);
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      const auto [at, is_new] = places.try_emplace(
          node->inputs[i], Place{Place::Kind::Input, static_cast<int32_t>(node_.inputs.size())});
      if (is_new) {
        node_.inputs.push_back(node->inputs[i]);
        node_.gradient_of.push_back(node->gradient_of[i]);
      }
      member.operands.push_back(at->second);
    }
    for (int32_t i = 0; i < std::ssize(node->outputs); ++i) {
      Place place{Place::Kind::Output, position(node_.outputs, node->outputs[i])};
      if (place.index < 0) {
        place = {Place::Kind::Scratch, 2 * i + bank};
        num_tiles_ = std::max(num_tiles_, place.index + 1);
      }
      member.operands.push_back(places[node->outputs[i]] = place);
    }
  }
}

void ElementwiseRun::join_graphs(std::span<const Node* const> nodes) {
  std::map<Value, int32_t> steps;  // the step of the joined graph that gives each value
  for (int32_t i = 0; i < std::ssize(node_.inputs); ++i) {
    steps[node_.inputs[i]] = i;
    graph_.push_back({DLOP_OPCODE_INPUT, DLOP_NODE_REAL, {-1, -1, -1}, i});
  }
  for (size_t m = 0; m < nodes.size(); ++m) {
    const DlopElementwise& function = *members_[m].function;
    std::vector<int32_t> moved;
    for (DlopNode step : expr::nodes_of(function)) {
      if (step.opcode == DLOP_OPCODE_INPUT) {
        moved.push_back(steps.at(nodes[m]->inputs[step.index]));
        continue;
      }
      if (step.opcode == DLOP_OPCODE_ATTR) step.index += members_[m].first_attr;
      for (int32_t& operand : step.operands) operand = operand < 0 ? operand : moved[operand];
      moved.push_back(static_cast<int32_t>(graph_.size()));
      graph_.push_back(step);
    }
    for (int32_t i = 0; i < function.num_outputs; ++i)
      steps[nodes[m]->outputs[i]] = moved[function.results[i]];
  }
  for (const Value output : node_.outputs) results_.push_back(steps.at(output));
}

// Only the last member may work in place, since an earlier one could overwrite what a later one reads. It
// takes the input that the members' own hints lead back to.
std::string ElementwiseRun::signature(std::span<const Node* const> nodes) const {
  const auto reused_by = [&](Value value) {
    if (position(nodes.back()->outputs, value) < 0) return -1;
    for (const Node* node : std::views::reverse(nodes)) {
      const int32_t output = position(node->outputs, value);
      if (output < 0) break;
      if (!node->output_spec(output).has(DLOP_PARAM_REUSES)) return -1;
      value = node->inputs[node->output_spec(output).alias];
    }
    return position(node_.inputs, value);
  };

  std::string text = "elementwise(";
  for (size_t i = 0; i < node_.inputs.size(); ++i) text += fmt::format("{}x{}: T[...]", i > 0 ? ", " : "", i);
  for (size_t i = 0; i < node_.attrs.size(); ++i)
    text += fmt::format(", a{}: {}", i, attr_type_name(node_.attrs[i].type));
  std::vector<bool> taken(node_.inputs.size());
  for (size_t i = 0; i < node_.outputs.size(); ++i) {
    text += fmt::format("{}y{}: T[...]", i > 0 ? ", " : ") -> (", i);
    const int32_t input = reused_by(node_.outputs[i]);
    if (input < 0 || taken[input]) continue;
    taken[input] = true;
    text += fmt::format(" reuses x{}", input);
  }
  return text + ")";
}

template <typename Real>
DlopStatus ElementwiseRun::loop(void* self, const void* const* inputs, void* const* outputs,
                                const double* attrs, int64_t count) {
  const auto& run = *static_cast<const ElementwiseRun*>(self);
  constexpr int64_t kElements = kScratchBytes / sizeof(Real);
  alignas(64) Real scratch[kElements];
  const int64_t tile = std::min(kLongestTile, kElements / run.num_tiles_ / DLOP_TILE_STEP * DLOP_TILE_STEP);
  void* arrays[2 * expr::kMaxOperands];
  for (int64_t begin = 0; begin < count; begin += tile) {
    for (const Member& member : run.members_) {
      std::ranges::transform(member.operands, arrays, [&](Place place) -> void* {
        if (place.kind == Place::Kind::Scratch) return scratch + place.index * tile;
        void* array =
            place.kind == Place::Kind::Input ? const_cast<void*>(inputs[place.index]) : outputs[place.index];
        return static_cast<Real*>(array) + begin;
      });
      const DlopElementwise& function = *member.function;
      const DlopTileLoop own = std::is_same_v<Real, float> ? function.loop_f32 : function.loop_f64;
      const DlopStatus status = own(function.context, arrays, arrays + function.num_inputs,
                                    attrs + member.first_attr, std::min(tile, count - begin));
      if (status != DLOP_OK) return status;
    }
  }
  return DLOP_OK;
}

}  // namespace dlop::impl::fuser
