#include "fuser/graph.h"

#include <fmt/format.h>

#include <ranges>

#include "base/dtype.h"
#include "base/error.h"
#include "base/sized.h"
#include "rules/wiring.h"

namespace dlop::impl::fuser {
namespace {

bool is_same_shaped_view(const Signature& signature, const TensorSpec& output) {
  if (!output.has(DLOP_PARAM_VIEWS) || output.shape_by_callback) return false;
  const TensorSpec& input = signature.inputs[output.alias];
  return !input.has(DLOP_PARAM_MUT) && input.dtype_text == output.dtype_text &&
         std::ranges::equal(input.dims, output.dims, {}, &DimSpec::text, &DimSpec::text);
}

std::vector<DlopStage> read_stages(const DlopStage* stages, int32_t count) {
  if (stages == nullptr || count < 1 || count > kMaxStages)
    refuse("a pipeline must have a list of 1 to {} stages; got {}", kMaxStages, stages ? count : 0);
  const size_t stride = stages->struct_size;
  if (stride < offsetof(DlopStage, attrs) || stride % alignof(DlopStage) != 0)
    refuse("a stage's struct_size must be sizeof(DlopStage); got {}", stride);
  std::vector<DlopStage> copies;
  for (int32_t i = 0; i < count; ++i) {
    copies.push_back(
        read_sized(reinterpret_cast<const DlopStage*>(reinterpret_cast<const char*>(stages) + i * stride)));
    if (copies.back().op == nullptr) refuse("the op of stage {} must not be null", i);
  }
  return copies;
}

void check_stage(const Op& op, uint64_t absent) {
  const std::vector<TensorSpec>& inputs = op.parsed->inputs;
  const char* why = unfit_for_pipeline(op);
  if (why == nullptr && op.backward != nullptr)
    why = unfit_for_pipeline(static_cast<const Op&>(*op.backward));
  if (why == nullptr && (inputs.empty() || chain_output(op) < 0)) why = "it needs an input and an output";
  if (why == nullptr &&
      std::ranges::any_of(rules::Wiring(op, op.num_inputs, op.num_outputs).sources(), [&](auto& source) {
        return source.role != DLOP_WIRE_INPUT && source.position >= op.num_outputs;
      })) {
    why = "its backward goes through what it writes";
  }
  if (why == nullptr && inputs[0].has(DLOP_PARAM_MUT)) why = "it writes its first input";
  if (why != nullptr) fail(DLOP_UNSUPPORTED, "it cannot be in a pipeline, since {}", why);
  for (size_t i = 0; i < kMaxParams; ++i) {
    if ((absent >> i & 1) != 0 && (i == 0 || i >= inputs.size() || !inputs[i].has(DLOP_PARAM_OPTIONAL)))
      refuse("only an optional input after the first may be absent; got input {}", i);
  }
}

}  // namespace

void Node::add_attribute(const DlopAttr& origin, const char* name) {
  origins.push_back(&origin);
  attrs.emplace_back(origin).name = name;
}

void Node::refresh_attributes() {
  for (size_t i = 0; i < attrs.size(); ++i) {
    const char* name = attrs[i].name;
    attrs[i] = *origins[i];
    attrs[i].name = name;
  }
}

bool Node::makes(size_t output) const {
  const TensorSpec& spec = output_spec(output);
  return outputs[output] != kAbsent && !(spec.has(DLOP_PARAM_VIEWS) && outputs[output] == inputs[spec.alias]);
}

bool Node::only_views() const {
  const Signature& signature = *op->parsed;
  return std::ranges::all_of(signature.outputs, [](auto& y) { return y.has(DLOP_PARAM_VIEWS); }) &&
         std::ranges::none_of(signature.inputs, [](auto& x) { return x.has(DLOP_PARAM_MUT); });
}

bool Node::reads(size_t input) const {
  if (inputs[input] == kAbsent) return false;
  return !only_views() ||
         std::ranges::any_of(op->parsed->outputs, [&](auto& y) { return std::cmp_equal(y.alias, input); });
}

std::string Node::name() const { return fmt::format("{}.{}", op->library->name, op->name); }

std::string Node::subject() const { return fmt::format("{} (stage {})", op->name, stage); }

const char* unfit_for_pipeline(const Op& op) {
  for (const auto* specs : {&op.parsed->inputs, &op.parsed->outputs}) {
    for (const TensorSpec& spec : *specs) {
      if (spec.format != DLOP_FORMAT_DENSE) return "it has a sparse tensor";
      if (spec.has(DLOP_PARAM_VARIADIC)) return "it has a variadic tensor";
      if (spec.has(DLOP_PARAM_DATA_DEPENDENT)) return "the size of an output depends on the data";
    }
  }
  return nullptr;
}

int chain_output(const Op& op) {
  const std::vector<TensorSpec>& specs = op.parsed->outputs;
  const auto found = std::ranges::find_if(specs, [](auto& spec) { return !spec.has(DLOP_PARAM_SAVED); });
  return found == specs.end() ? -1 : static_cast<int>(found - specs.begin());
}

Graph::Graph(const DlopStage* stages, int32_t count) {
  for (const DlopStage& stage : read_stages(stages, count)) add_stage(stage);

  num_values = num_inputs();
  for (Value input = 0; input < num_values; ++input) sources.push_back({-1, input});
  outputs.push_back(0);
  for (Node& node : forward) {
    node.inputs[0] = outputs[0];
    add_outputs(node);
    const int chain = chain_output(*node.op);
    for (int i = 0; i < std::ssize(node.outputs); ++i) {
      if (node.makes(i)) sources.push_back({node.stage, i});
      if (i > chain && !node.output_spec(i).has(DLOP_PARAM_SAVED)) outputs.push_back(node.outputs[i]);
    }
    outputs[0] = node.outputs[chain];
  }

  for (const Value output : outputs) seeds.push_back({num_values++, output});
  for (Value input = 0; input < num_inputs(); ++input) results.push_back({kAbsent, input});
  Value chain = seeds[0].value;
  size_t extra_outputs = outputs.size();
  for (const Node& node : std::views::reverse(forward)) add_backward(node, chain, extra_outputs);
  results[0].value = chain;
}

Attributes::Change Graph::rebind(int32_t stage, const DlopAttr* attrs, int32_t num_attrs) {
  using Change = Attributes::Change;
  if (stage < 0 || stage >= std::ssize(forward))
    refuse("'stage' must be from 0 to {}; got {}", forward.size() - 1, stage);
  Node& node = forward[stage];
  try {
    if (attributes_[stage].assign(*node.op, attrs, num_attrs, inference_) == Change::None)
      return Change::None;
  } catch (const Error&) {
    rethrow_about(node.subject());
  }
  const std::span values(attributes_[stage].data(), node.attrs.size());
  const bool same_types = std::ranges::equal(values, node.attrs, [](const DlopAttr& a, const DlopAttr& b) {
    return a.type == b.type && (a.type != DLOP_ATTR_DTYPE || a.as.dtype == b.as.dtype);
  });
  std::ranges::copy(values, node.attrs.begin());
  for (Node& each : backward) each.refresh_attributes();
  return same_types ? Change::Harmless : Change::Any;
}

void Graph::add_stage(const DlopStage& stage) {
  const Op& op = static_cast<const Op&>(*stage.op);
  Node& node = forward.emplace_back(
      Node{.op = &op, .stage = static_cast<int32_t>(attributes_.size()), .first_draw = draws});
  try {
    check_stage(op, stage.absent);
    attributes_.emplace_back().assign(op, stage.attrs, stage.num_attrs, inference_);
  } catch (const Error&) {
    rethrow_about(node.subject());
  }
  node.attrs.assign(attributes_.back().data(), attributes_.back().data() + op.num_attrs);
  for (const DlopAttr& attr : node.attrs) node.origins.push_back(&attr);
  node.gradient_of.assign(op.num_inputs, kAbsent);
  node.inputs.assign(op.num_inputs, kAbsent);
  draws += op.draws;
  for (int i = node.stage == 0 ? 0 : 1; i < op.num_inputs; ++i) {
    if ((stage.absent >> i & 1) != 0) continue;
    const TensorSpec& spec = op.parsed->inputs[i];
    node.inputs[i] = num_inputs();
    input_names.push_back(fmt::format("'{}' of {}", spec.name, node.subject()));
    written.push_back(spec.has(DLOP_PARAM_MUT));
  }
}

void Graph::add_outputs(Node& node) {
  const Signature& signature = *node.op->parsed;
  for (const TensorSpec& spec : signature.outputs)
    node.outputs.push_back(is_same_shaped_view(signature, spec) ? node.inputs[spec.alias] : num_values++);
}

// `chain` is the gradient that reaches this stage, or absent if none does; it becomes the one that leaves.
// `extra_outputs` counts the pipeline's outputs that later stages did not make.
void Graph::add_backward(const Node& stage, Value& chain, size_t& extra_outputs) {
  const Op& op = *stage.op;
  const int first = chain_output(op);
  std::vector<Value> gradients(op.num_outputs, kAbsent);
  gradients[first] = std::exchange(chain, kAbsent);
  for (int i = op.num_outputs - 1; i > first; --i) {
    if (!stage.output_spec(i).has(DLOP_PARAM_SAVED)) gradients[i] = seeds[--extra_outputs].value;
  }
  if (op.backward == nullptr) return;

  Node node{.op = static_cast<const Op*>(op.backward), .stage = stage.stage, .first_draw = stage.first_draw};
  const rules::Wiring wiring(op, op.num_inputs, op.num_outputs);
  for (const int index : wiring.attributes()) node.add_attribute(stage.attrs[index], stage.attrs[index].name);
  for (const auto& [role, at, param, optional] : wiring.sources()) {
    const Value named = (role == DLOP_WIRE_INPUT ? stage.inputs : stage.outputs)[at];
    const bool is_gradient = role == DLOP_WIRE_OUTPUT_GRAD;
    if (is_gradient && gradients[at] == kAbsent)
      gradients[at] = seeds.emplace_back(Gradient{num_values++, named}).value;
    node.inputs.push_back(is_gradient ? gradients[at] : named);
    node.gradient_of.push_back(is_gradient ? named : kAbsent);
  }
  add_outputs(node);
  for (const auto& [input, i] : wiring.targets()) {
    if (input == 0) {
      chain = node.outputs[i];
    } else if (stage.inputs[input] != kAbsent) {
      results[stage.inputs[input]].value = node.outputs[i];
    }
  }
  backward.push_back(std::move(node));
}

}  // namespace dlop::impl::fuser
