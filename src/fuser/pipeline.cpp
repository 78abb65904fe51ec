#include "fuser/pipeline.h"

#include <fmt/format.h>

#include "base/sized.h"
#include "host/arguments.h"
#include "host/random_key.h"

namespace dlop::impl::fuser {
namespace {

constexpr size_t kMostPlans = 16;

void check_list(const void* list, int32_t count, size_t expected, const char* what) {
  if (std::cmp_not_equal(count, expected) || (count > 0 && list == nullptr))
    refuse("the step must have {} {}; got {}", expected, what, list != nullptr ? count : 0);
}

void check_dense(const DlopTensor& tensor, const char* name) {
  check_tensor(tensor, name);
  if (tensor.format != DLOP_FORMAT_DENSE)
    refuse("'{}' must be dense; got {}", name, format_name(tensor.format));
}

DlopStep read_step(const DlopStep& given) {
  const DlopStep step = read_sized(&given);
  if (step.allocate == nullptr) refuse("the step's 'allocate' must not be null");
  return step;
}

void describe_direction(const char* title, const Grouping& grouping, const Binding& binding,
                        std::string& text) {
  text += title;
  if (grouping.groups.empty()) text += "  nothing to run\n";
  for (const Group& group : grouping.groups) {
    text += "  ";
    if (group.fused) text += (group.run ? group.fused->op->name : group.fused->name()) + " = ";
    for (const Node* member : group.members)
      text += (member == group.members[0] ? "" : " + ") + member->name();
    text += binding.splits(group) ? " (unfused for the latest shapes)\n" : "\n";
  }
  for (const std::string& note : grouping.notes) text += fmt::format("  ({})\n", note);
}

}  // namespace

Pipeline::Planned::Planned(const Pipeline& owner, Configuration configuration)
    : plan(owner.graph_, owner.matcher_ ? &*owner.matcher_ : nullptr, std::move(configuration)),
      binding(owner.context_, owner.graph_, plan),
      serial(owner.plans_made_) {}

Pipeline::Pipeline(std::shared_ptr<Context> context, const DlopStage* stages, int32_t count, uint32_t flags)
    : context_(std::move(context)),
      graph_(stages, count),
      resource_(*context_, nullptr),
      executor_(resource_, (flags & DLOP_PIPELINE_ANY_ORDER) != 0) {
  if ((flags & ~uint32_t{DLOP_PIPELINE_UNFUSED | DLOP_PIPELINE_ANY_ORDER}) != 0)
    fail(DLOP_UNSUPPORTED, "unknown pipeline flags {:#x}", flags);
  if ((flags & DLOP_PIPELINE_UNFUSED) == 0) matcher_.emplace(graph_);
  for (Value input = 0; input < graph_.num_inputs(); ++input) {
    if (graph_.written[input]) written_.push_back(input);
  }
}

void Pipeline::rebind(int32_t stage, const DlopAttr* attrs, int32_t num_attrs) {
  const Attributes::Change change = graph_.rebind(stage, attrs, num_attrs);
  if (change == Attributes::Change::None) return;
  plans_.remove_if([&](Planned& planned) {
    planned.binding.forget();
    return change == Attributes::Change::Any || !planned.plan.refresh_attributes();
  });
}

Pipeline::Planned& Pipeline::plan_for(const DlopStep& step) {
  check_list(step.inputs, step.num_inputs, graph_.num_inputs(), "inputs");
  asked_.dtypes.clear();
  asked_.wanted.clear();
  for (int32_t i = 0; i < step.num_inputs; ++i) {
    const DlopTensor* input = step.inputs[i];
    const std::string& name = graph_.input_names[i];
    if (input == nullptr) refuse("{} is required", name);
    try {
      check_dense(*input, "it");
    } catch (const Error&) {
      rethrow_about(name);
    }
    const DLDevice device = computing_device(input->dl.device);
    if (i == 0) asked_.device = device;
    if (device != asked_.device) {
      refuse("{} must be on {}, since {} is; got {}", name, describe(asked_.device), graph_.input_names[0],
             describe(device));
    }
    asked_.dtypes.push_back(input->dl.dtype);
    asked_.wanted.push_back(step.wanted != nullptr && step.wanted[i] != 0);
  }

  const auto found =
      std::ranges::find_if(plans_, [&](const Planned& old) { return old.plan.configuration == asked_; });
  if (found != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, found);
  } else {
    plans_.emplace_front(*this, asked_);
    ++plans_made_;
    if (plans_.size() > kMostPlans) plans_.pop_back();
  }
  return plans_.front();
}

void Pipeline::check_memory(const DlopTensor& tensor, std::string_view name) const {
  if (tensor.dl.data == nullptr && element_count(tensor.dl) > 0)
    refuse("{} is {}, but its data is null", name, describe(tensor.dl));
  if (const DLDevice device = computing_device(tensor.dl.device); device != asked_.device)
    refuse("{} must be on {}, since the inputs are; got {}", name, describe(asked_.device), describe(device));
}

// The host would refuse these too, but perhaps after an earlier stage had written.
void Pipeline::check_written(const DlopStep& step) const {
  for (const Value input : written_) {
    const std::string& name = graph_.input_names[input];
    const View view(step.inputs[input]->dl);
    if ((step.inputs[input]->flags & DLOP_TENSOR_READ_ONLY) != 0)
      refuse("{} is written, so it must not be read-only", name);
    if (may_overlap_itself(view)) refuse("{} is written, so its elements must not share memory", name);
    for (const Value other : written_) {
      if (other < input && may_overlap(view, View(step.inputs[other]->dl)))
        refuse("{} and {} are both written, so they must not overlap", graph_.input_names[other], name);
    }
  }
}

// So that fused and unfused agree, and the backward finds what the forward read.
void Pipeline::shield_from_writes() {
  for (const Value written : written_) {
    for (Value input = 0; input < graph_.num_inputs(); ++input) {
      if (!graph_.written[input] && executor_.is_needed(input) &&
          may_overlap(executor_.view(input), executor_.view(written))) {
        executor_.copy_out(input);
      }
    }
  }
}

const DlopStepResult& Pipeline::forward(const DlopStep& given) {
  const DlopStep step = read_step(given);
  Binding& binding = plan_for(step).binding;
  for (int32_t i = 0; i < step.num_inputs; ++i) check_memory(*step.inputs[i], graph_.input_names[i]);
  binding.bind({step.inputs, static_cast<size_t>(step.num_inputs)});
  check_written(step);

  resource_.set_device(asked_.device);
  const RunScope scope(resource_, step.stream);
  const DlopRandomKey key =
      graph_.draws > 0 ? key_for_run(step.random, graph_.draws, context_, resource_) : DlopRandomKey{};
  executor_.begin(step, binding, binding.forward(), step.num_inputs);
  for (int32_t i = 0; i < step.num_inputs; ++i) executor_.give(i, *step.inputs[i], i, /*owned=*/false);
  shield_from_writes();
  return finish(binding.forward(), graph_.outputs.size(), key);
}

void Pipeline::check_backward(const DlopStep& step, const Planned& planned) const {
  check_list(step.gradients, step.num_gradients, graph_.outputs.size(), "gradients");
  check_list(step.saved, step.num_saved, planned.plan.saved.size(), "saved tensors");
  if (graph_.draws > 0 && step.random == nullptr)
    refuse("a backward step needs the forward step's random key");
  for (int32_t i = 0; i < step.num_gradients + step.num_saved; ++i) {
    const bool is_saved = i >= step.num_gradients;
    const int32_t at = is_saved ? i - step.num_gradients : i;
    const DlopTensor* tensor = (is_saved ? step.saved : step.gradients)[at];
    const View* type = planned.binding.type((is_saved ? planned.plan.saved : graph_.outputs)[at]);
    if (type == nullptr || (tensor == nullptr && !is_saved)) continue;
    const char* what = is_saved ? "saved tensor" : "the gradient of output";
    if (tensor == nullptr) refuse("{} {} is required", what, at);
    check_dense(*tensor, is_saved ? "saved" : "gradients");
    check_memory(*tensor, is_saved ? "a saved tensor" : "a gradient");
    const bool fits =
        std::ranges::equal(shape_of(tensor->dl), shape_of(*type)) ||
        (is_saved && element_count(tensor->dl) == element_count(*type) && is_dense(View(tensor->dl)));
    if (!fits || tensor->dl.dtype != type->dtype)
      refuse("{} {} must be {}; got {}", what, at, describe(*type), describe(tensor->dl));
  }
}

const DlopStepResult& Pipeline::backward(const DlopStep& given) {
  const DlopStep step = read_step(given);
  Planned& planned = plan_for(step);
  Binding& binding = planned.binding;
  binding.bind({step.inputs, static_cast<size_t>(step.num_inputs)});
  const Program& program = binding.backward();
  check_backward(step, planned);

  resource_.set_device(asked_.device);
  const RunScope scope(resource_, step.stream);
  executor_.begin(step, binding, program, step.num_gradients + step.num_saved);
  for (int32_t i = 0; i < step.num_saved; ++i) {
    const Value value = planned.plan.saved[i];
    if (executor_.is_needed(value))
      executor_.give(value, *step.saved[i], step.num_gradients + i, /*owned=*/false);
  }
  for (int32_t i = 0; i < std::ssize(graph_.seeds); ++i) {
    const Value value = graph_.seeds[i].value;
    if (!executor_.is_needed(value)) continue;
    if (i >= step.num_gradients || step.gradients[i] == nullptr) {
      executor_.give_zeros(value);
      continue;
    }
    executor_.give(value, *step.gradients[i], i, step.donated != nullptr && step.donated[i] != 0);
    executor_.make_dense(value);
  }
  return finish(program, program.results.size(), graph_.draws > 0 ? *step.random : DlopRandomKey{});
}

const DlopStepResult& Pipeline::finish(const Program& program, size_t num_outputs, const DlopRandomKey& key) {
  tensors_.resize(program.results.size());
  executor_.run(key);
  std::ranges::transform(program.results, tensors_.begin(),
                         [&](Value value) { return executor_.result(value); });
  return result_ = {.struct_size = sizeof result_,
                    .outputs = tensors_.data(),
                    .saved = tensors_.data() + num_outputs,
                    .num_outputs = static_cast<int32_t>(num_outputs),
                    .num_saved = static_cast<int32_t>(tensors_.size() - num_outputs),
                    .random = key};
}

const DlopPlan& Pipeline::describe_plan(const DlopStep* given) {
  if (given == nullptr && plans_.empty()) refuse("the pipeline has no plan yet, so 'step' must not be null");
  const Planned& planned = given != nullptr ? plan_for(read_sized(given)) : plans_.front();
  const Plan& plan = planned.plan;
  text_.clear();
  describe_direction("forward\n", plan.forward, planned.binding, text_);
  describe_direction("backward\n", plan.backward, planned.binding, text_);
  if (!plan.obstacle.empty()) text_ += fmt::format("  ({})\n", plan.obstacle);
  sources_.clear();
  for (const Value value : plan.saved) sources_.push_back(graph_.sources[value]);
  return described_ = {sizeof described_, text_.c_str(), sources_.data(),
                       static_cast<int32_t>(sources_.size()), planned.serial};
}

}  // namespace dlop::impl::fuser
