// Binding, planning and results. What a run does on its way to the kernel is in execution.cpp.
#include "host/bound_call.h"

#include <fmt/ranges.h>

#include "host/backward.h"
#include "host/nested_calls.h"
#include "host/outputs.h"

namespace dlop::impl {

BoundCall::BoundCall(std::shared_ptr<Context> context, const Op& op, const DlopAttr* attrs, int32_t num_attrs,
                     Options options)
    : context_(std::move(context)), resource_(*context_, this), op_(op), options_(options) {
  call_ = {.struct_size = sizeof call_, .resource = &resource_.table(), .num_attrs = op.num_attrs};
  shortcut().call = &call_;
  resource_.note_leftovers_in(shortcut().unfinished);
  rebind(attrs, num_attrs);
}

BoundCall::~BoundCall() { release_device(); }

void BoundCall::rebind(const DlopAttr* attrs, int32_t num_attrs) {
  const Attributes::Change change = attributes_.assign(op_, attrs, num_attrs, inference_);
  call_.attrs = attributes_.data();
  // A harmless value's bounds have just been checked, unless forms or a callback have a say.
  const bool all_matter = op_.next_form != nullptr || op_.infer != nullptr;
  if (change == Attributes::Change::Any || (change == Attributes::Change::Harmless && all_matter)) {
    layout_.forget();
    forget_last_run();
  }
}

void BoundCall::allow_any_order(bool allowed) {
  if (std::exchange(options_.any_order, allowed) == allowed) return;
  layout_.forget();
  forget_last_run();
}

void BoundCall::forget_last_run() {
  last_ = Last::Nothing;
  shortcut_.forget();
}

void BoundCall::plan(const DlopArguments& arguments) {
  layout_.plan(op_, attributes_.data(), arguments, inference_, options_.copy_views, options_.any_order);
  const Op& form = layout_.form();
  const DLDevice device = layout_.device();
  const DlopKernel* kernel = form.kernel_for(device.device_type);
  try {
    if (kernel == nullptr && form.device_types[0] != DLOP_ANY_DEVICE &&
        (layout_.needs_kernel() || !layout_.slots().empty())) {
      std::vector<std::string> names;
      for (const int32_t type : std::span(form.device_types, form.num_device_types))
        names.push_back(device_type_name(type));
      fail(DLOP_UNSUPPORTED, "its tensors must be on {}, where it has a kernel; got {}",
           fmt::join(names, " or "), describe(device));
    }
    if (kernel != kernel_ || device != resource_.device()) release_device();
    resource_.set_device(device);
    result_tensors_.resize(layout_.outputs().size());
    result_list_.resize(layout_.outputs().size());
  } catch (...) {
    layout_.forget();
    throw;
  }
  kernel_ = kernel;
  shortcut().compute = kernel ? kernel->compute : nullptr;
  call_.context = kernel ? kernel->context : nullptr;
  call_.num_inputs = static_cast<int32_t>(layout_.inputs().size());
  call_.num_outputs = static_cast<int32_t>(layout_.outputs().size());
  call_.inputs = layout_.kernel_tensors();
  call_.outputs = call_.inputs + call_.num_inputs;
  resource_.table().random = form.draws > 0 ? &key_ : nullptr;
  layout_.accept(arguments);
}

// Destroys the state and the plans, with their device current if it can be made so.
void BoundCall::release_device() noexcept {
  std::optional<DeviceScope> scope;
  try {
    scope.emplace(resource_.backend(), resource_.device());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The device is gone, as it is while the process exits. The state's own memory still needs freeing.
  }
  if (has_state_) kernel_->destroy_state(kernel_->context, call_.state);
  has_state_ = false;
  call_.state = nullptr;
  resource_.drop_plans();
}

void BoundCall::allocate_output(int32_t output, int64_t count, int32_t index_bits) {
  if (arguments_ == nullptr) {
    fail(DLOP_FAILED, "its kernel allocated output {}, but it has no sparse or data-dependent one", output);
  }
  allocate_deferred(layout_, *arguments_, output, count, index_bits);
}

void BoundCall::call_op(const char* name, const DlopArguments& arguments, const DlopAttr* attrs,
                        int32_t num_attrs) {
  if (!nested_) nested_ = std::make_unique<NestedCalls>(context_, op_, options_.depth + 1);
  nested_->run(name, arguments, attrs, num_attrs, key_, draws_left_);
}

void BoundCall::run_backward(const DlopArguments& forward, const DlopArguments& gradients) {
  forget_last_run();
  if (!backward_) backward_ = std::make_unique<Backward>(context_);
  backward_->run(op_, attributes_.data(), forward, gradients, options_.any_order);
  last_ = Last::Backward;
}

const DlopResult& BoundCall::result() noexcept {
  if (last_ == Last::Backward) return backward_->result();
  result_ = {.struct_size = sizeof result_, .partial = last_ == Last::Partial};
  if (last_ != Last::Run) return result_;
  const std::span<Slot> outputs = layout_.outputs();
  for (const Slot& slot : outputs) {
    DlopTensor& tensor = result_tensors_[slot.position];
    tensor = slot.tensor;
    tensor.dl = slot.given;
    if (shortcut_.known()) tensor.dl.data = slot.tensor.dl.data;
    result_list_[slot.position] = slot.source == Slot::Source::Absent ? nullptr : &tensor;
  }
  result_.form = &layout_.form();
  result_.outputs = result_list_.data();
  result_.num_outputs = static_cast<int32_t>(outputs.size());
  result_.random = key_;
  return result_;
}

const DlopInferred& BoundCall::infer(const DlopShape* inputs, int32_t num_inputs, int32_t num_symbols) {
  if (num_symbols < 0) refuse("the number of symbols must not be negative; got {}", num_symbols);
  infer_inputs_.assign(input_count(op_, num_inputs), {nullptr, -1});
  if (num_inputs > 0 && inputs == nullptr) refuse("its list of {} inputs is null", num_inputs);
  std::copy_n(inputs, num_inputs, infer_inputs_.begin());
  check_shapes(op_, infer_inputs_, num_symbols);
  inference_.run(op_, attributes_.data(), infer_inputs_, num_symbols);
  const DimTable& table = inference_.table();
  inferred_ = {sizeof inferred_,
               inference_.outputs().data(),
               table.nodes().data(),
               table.conditions().data(),
               static_cast<int32_t>(inference_.outputs().size()),
               static_cast<int32_t>(table.nodes().size()),
               static_cast<int32_t>(table.conditions().size())};
  return inferred_;
}

}  // namespace dlop::impl
