#include "fuser/binding.h"

namespace dlop::impl::fuser {
namespace {

bool has_type(const View* type, const DlopShape& shape) {
  if (type == nullptr) return shape.ndim < 0;
  return type->ndim == shape.ndim && type->dtype == shape.dtype &&
         std::equal(shape.dims, shape.dims + shape.ndim, type->shape);
}

DlopShape shape_for(const DLTensor* tensor) {
  return tensor != nullptr ? DlopShape{tensor->shape, tensor->ndim, tensor->dtype} : DlopShape{nullptr, -1};
}

}  // namespace

void Binding::bind(std::span<const DlopTensor* const> inputs) {
  bool same = directions_bound_ > 0;
  for (Value i = 0; same && i < std::ssize(inputs); ++i) same = has_type(type(i), shape_for(&inputs[i]->dl));
  if (same) return;

  directions_bound_ = 0;
  types_.assign(graph_.num_values, std::nullopt);
  for (Value i = 0; i < std::ssize(inputs); ++i) set_type(i, shape_for(&inputs[i]->dl));
  for (const Node& node : graph_.forward) infer_outputs(node);
  Program& program = programs_[0] = {};
  emit(plan_.forward, plan_.readers[0], program);
  program.results = graph_.outputs;
  program.results.insert(program.results.end(), plan_.saved.begin(), plan_.saved.end());
  count_uses(program);
  directions_bound_ = 1;
}

const Program& Binding::backward() {
  Program& program = programs_[1];
  if (directions_bound_ == 2) return program;
  if (!plan_.obstacle.empty()) fail(DLOP_UNSUPPORTED, "{}", plan_.obstacle);

  program = {};
  types_.resize(graph_.num_values);
  for (const Gradient& seed : graph_.seeds) set_type(seed.value, shape_for(type(seed.of)));
  for (const Group& group : plan_.backward.groups) {
    for (const Node* node : group.members) infer_outputs(*node);
  }
  emit(plan_.backward, plan_.readers[1], program);
  for (const Gradient& result : plan_.results) program.results.push_back(emit_sum(result, program));
  count_uses(program);
  directions_bound_ = 2;
  return program;
}

bool Binding::splits(const Group& group) const {
  return std::ranges::any_of(std::span(programs_, directions_bound_), [&](const Program& program) {
    return std::ranges::count(program.split, &group) > 0;
  });
}

std::span<const DlopShape> Binding::infer(const Node& node) {
  shapes_.clear();
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const bool summed = node.gradient_of[i] != kAbsent && type(node.inputs[i]) != nullptr;
    shapes_.push_back(shape_for(type(summed ? node.gradient_of[i] : node.inputs[i])));
  }
  inference_.run(*node.op, node.attrs.data(), shapes_, 0);
  return inference_.outputs();
}

void Binding::set_type(Value value, const DlopShape& shape) {
  if (shape.ndim < 0) return types_[value].reset();
  types_[value].emplace(nullptr, plan_.configuration.device, shape.dtype, std::span(shape.dims, shape.ndim));
}

void Binding::infer_outputs(const Node& node) try {
  const std::span<const DlopShape> shapes = infer(node);
  for (size_t i = 0; i < shapes.size(); ++i) {
    const TensorSpec& spec = node.output_spec(i);
    if (node.makes(i) && std::ranges::count(plan_.omitted, node.outputs[i]) == 0)
      set_type(node.outputs[i], shapes[i]);
    if (shapes[i].ndim < 0) continue;
    const auto dense = [&](const DlopShape& shape) {
      return View(nullptr, plan_.configuration.device, shape.dtype, std::span(shape.dims, shape.ndim));
    };
    const View output = dense(shapes[i]);
    check_layout(output, spec.name);
    if (!spec.has(DLOP_PARAM_VIEWS)) continue;
    const View input = dense(shapes_[spec.alias]);
    if (node.makes(i) ? byte_count(input) != byte_count(output) : !has_type(&input, shapes[i])) {
      refuse("'{}' is a view of '{}', so must be as large as {}; got {}", spec.name, spec.alias_name,
             describe(input), describe(output));
    }
  }
} catch (const Error&) {
  rethrow_about(node.subject());
}

bool Binding::needs_sum(Gradient gradient) const {
  const View* given = type(gradient.value);
  const View* wanted = type(gradient.of);
  if (given == nullptr || wanted == nullptr || has_type(given, shape_for(wanted))) return false;
  if (given->dtype != wanted->dtype || !broadcasts_to(shape_of(*wanted), shape_of(*given)))
    fail(DLOP_FAILED, "a backward must give the gradient {}; got {}", describe(*wanted), describe(*given));
  return true;
}

// Broadcasting can part a fused op from its chain, and an op may refuse some sizes.
bool Binding::still_fuses(const Group& group, const std::vector<int32_t>& readers) {
  for (const Node* member : group.members) {
    for (size_t i = 0; i < member->inputs.size(); ++i) {
      if (needs_sum({member->inputs[i], member->gradient_of[i]})) return false;
    }
  }
  const Node& node = *group.fused;
  std::span<const DlopShape> shapes;
  try {
    shapes = infer(node);
  } catch (const Error& error) {
    if (error.status() == DLOP_OUT_OF_MEMORY) throw;
    return false;
  }
  for (size_t i = 0; i < shapes.size(); ++i) {
    const Value output = node.outputs[i];
    const bool is_made =
        output != kAbsent && (readers[output] > 0 || !node.output_spec(i).has(DLOP_PARAM_OPTIONAL));
    if (is_made && !has_type(type(output), shapes[i])) return false;
  }
  return true;
}

void Binding::emit(const Grouping& grouping, const std::vector<int32_t>& all_readers, Program& program) {
  std::vector<int32_t> readers = all_readers;
  for (const Group& group : grouping.groups) {
    const auto count_own_reads = [&](int32_t step) {
      for (const Node* member : group.members) {
        for (size_t i = 0; i < member->inputs.size(); ++i) {
          if (member->reads(i)) readers[member->inputs[i]] += step;
        }
      }
    };
    if (group.fused) {
      count_own_reads(-1);
      if (still_fuses(group, readers)) {
        emit(*group.fused, readers, program);
        continue;
      }
      count_own_reads(1);
      program.split.push_back(&group);
    }
    for (const Node* member : group.members) emit(*member, readers, program);
  }
}

void Binding::emit(const Node& node, const std::vector<int32_t>& readers, Program& program) {
  for (const Value input : node.inputs) {
    if (&program == &programs_[1] && type(input) != nullptr && std::ranges::count(plan_.blanks, input) > 0)
      program.instructions.push_back({.outputs = {input}});
  }
  Instruction instruction{.node = &node};
  for (size_t i = 0; i < node.inputs.size(); ++i)
    instruction.inputs.push_back(node.reads(i) ? emit_sum({node.inputs[i], node.gradient_of[i]}, program)
                                               : kAbsent);
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    const Value output = node.makes(i) && type(node.outputs[i]) != nullptr ? node.outputs[i] : kAbsent;
    const bool skipped =
        node.output_spec(i).has(DLOP_PARAM_OPTIONAL) && (output == kAbsent || readers[output] == 0);
    instruction.outputs.push_back(skipped ? kAbsent : output);
    instruction.unwanted |= static_cast<uint64_t>(skipped) << i;
  }
  if (!node.only_views()) {
    std::unique_ptr<BoundCall>& call = calls_[&node];
    if (call) {
      call->rebind(node.attrs.data(), node.op->num_attrs);
    } else {
      call = std::make_unique<BoundCall>(context_, *node.op, node.attrs.data(), node.op->num_attrs,
                                         BoundCall::Options{});
    }
    instruction.call = call.get();
  }
  program.instructions.push_back(std::move(instruction));
}

// The value at the shape of the one whose gradient it is.
Value Binding::emit_sum(Gradient gradient, Program& program) {
  if (type(gradient.value) == nullptr) return kAbsent;
  if (!needs_sum(gradient)) return gradient.value;
  const auto sum = static_cast<Value>(types_.size());
  types_.emplace_back(View(*type(gradient.of)));
  program.instructions.push_back({.inputs = {gradient.value}, .outputs = {sum}});
  return sum;
}

void Binding::count_uses(Program& program) const {
  program.uses.assign(types_.size(), 0);
  const auto count = [&](const std::vector<Value>& values) {
    for (const Value value : values) {
      if (type(value) != nullptr) ++program.uses[value];
    }
  };
  for (const Instruction& instruction : program.instructions) count(instruction.inputs);
  count(program.results);
}

}  // namespace dlop::impl::fuser
