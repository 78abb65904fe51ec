// The steps of a run that takes no shortcut: devices, sparse inputs, new outputs, staged copies, state and
// random numbers.
#include <optional>

#include "host/bound_call.h"
#include "host/outputs.h"
#include "host/random_key.h"

namespace dlop::impl {
namespace {

using Source = Slot::Source;

class TraceScope {
 public:
  TraceScope(Backend& backend, const char* name) : backend_(backend) { backend.begin_trace(name); }
  TraceScope(const TraceScope&) = delete;
  TraceScope& operator=(const TraceScope&) = delete;
  ~TraceScope() { backend_.end_trace(); }

 private:
  Backend& backend_;
};

// The caller's memory, at the kernel's shape.
DLTensor callers_side(const Slot& slot) {
  DLTensor tensor = slot.broadcast;
  tensor.data = slot.given.data;
  return tensor;
}

}  // namespace

void BoundCall::run_in_full(const DlopArguments& arguments) {
  forget_last_run();
  // A layout with no plan has a negative count too, which must not pass for a match.
  if (arguments.struct_size < sizeof arguments || arguments.num_inputs < 0 || !layout_.accept(arguments)) {
    plan(arguments);
  }
  const bool overlapped = layout_.settle_overlaps();
  execute(arguments, /*again=*/false);
  if (layout_.is_plain() && !overlapped && layout_.device().device_type == kDLCPU &&
      layout_.form().draws == 0) {
    shortcut_.learn(layout_, arguments);
  }
}

void BoundCall::execute(const DlopArguments& arguments, bool again) {
  const bool on_cpu = layout_.device().device_type == kDLCPU;
  const RunScope scope(resource_, on_cpu ? nullptr : arguments.stream);
  std::optional<TraceScope> trace;
  if (!on_cpu) {
    refuse_capture();
    if (context_->settings().trace) trace.emplace(resource_.backend(), op_.name);
  }
  if (layout_.is_irregular()) admit_sparse(arguments);
  if (!again) place_outputs(arguments);
  stage_in();
  compute(arguments);
  stage_out();
  last_ = Last::Run;
}

void BoundCall::execute_again(void* const* data, void* stream) {
  if (last_ != Last::Run) refuse("there is no successful run with these attributes to repeat");
  if (layout_.is_irregular())
    refuse("a run with sparse or data-dependent tensors cannot be repeated unchecked");
  forget_last_run();
  for (Slot& slot : layout_.slots()) {
    slot.set_data(*data++);
    slot.tensor.flags = 0;  // the caller vouched for other memory
  }
  execute({.struct_size = sizeof(DlopArguments), .stream = stream}, /*again=*/true);
}

void BoundCall::end_directly(DlopStatus status) {
  const RunScope scope(resource_, nullptr);
  if (status == DLOP_OK) return;
  forget_last_run();
  last_ = Last::Partial;
  resource_.failure().raise(status, "its kernel");
}

void BoundCall::refuse_capture() {
  const char* why =
      (layout_.form().flags & DLOP_OP_SYNCHRONIZES) != 0 ? "its kernel waits for the device" : nullptr;
  for (const Slot& slot : layout_.slots()) {
    if (slot.source == Source::Deferred && slot.open_dimension >= 0) {
      why = "the size of an output depends on the data";
    } else if (slot.source == Source::Given && slot.is_sparse() &&
               (slot.tensor.flags & DLOP_TENSOR_VALIDATED) == 0) {
      why = "validating sparse indices waits for the device; validate them before the capture";
    }
  }
  if (why != nullptr && resource_.backend().capturing(resource_.stream())) {
    fail(DLOP_UNSUPPORTED, "it cannot be captured in a graph, since {}", why);
  }
}

void BoundCall::admit_sparse(const DlopArguments& arguments) {
  for (Slot& slot : layout_.inputs()) {
    if (slot.source != Source::Given || !slot.is_sparse()) continue;
    SparseParts& parts = *slot.parts;
    view_sparse(*arguments.inputs[slot.position], slot.spec->name, parts);
    parts.attach_to(slot.tensor);
    for (View* part : {&parts.values, &parts.indices, &parts.indptr}) {
      if (part == &parts.indptr && slot.tensor.indptr == nullptr) continue;
      make_dense(resource_, resource_.backend(), *part, layout_.overlaps_written(*part));
    }
    if ((slot.tensor.flags & DLOP_TENSOR_VALIDATED) == 0) {
      validate_indices(resource_, resource_.backend(), slot.tensor, slot.spec->name);
    }
  }
}

void BoundCall::place_outputs(const DlopArguments& arguments) {
  for (Slot& slot : layout_.outputs()) {
    slot.allocated = false;
    if (slot.source == Source::Allocated) {
      allocate_part(arguments, slot.position, DLOP_PART_DENSE, slot.given, slot.spec->name);
      slot.set_data(slot.given.data);
    } else if (slot.source == Source::Viewed) {
      slot.set_data(layout_.aliased_by(slot).given.data);
    } else if (slot.source == Source::Deferred) {
      slot.tensor = {.struct_size = sizeof(DlopTensor), .dl = slot.dense, .format = slot.spec->format};
    }
  }
}

void BoundCall::stage_in() {
  for (Slot& slot : layout_.slots()) {
    if (!slot.staged || element_count(slot.dense) == 0) continue;
    slot.tensor.dl.data = resource_.workspace(byte_count(slot.dense));
    if (!slot.is_output) resource_.backend().copy(resource_, callers_side(slot), slot.tensor.dl);
  }
}

void BoundCall::compute(const DlopArguments& arguments) {
  const int32_t draws = draws_left_ = layout_.form().draws;
  if (draws > 0) key_ = key_for_run(arguments.random, draws, context_, resource_);
  last_ = Last::Partial;
  if (!layout_.needs_kernel()) return;

  arguments_ = nullptr;
  if (kernel_->create_state != nullptr && !has_state_) {
    const DlopStatus status = kernel_->create_state(kernel_->context, &resource_.table(), &call_.state);
    if (status != DLOP_OK) resource_.failure().raise(status, "making its state");
    has_state_ = true;
  }
  arguments_ = &arguments;
  const DlopStatus status = kernel_->compute(&call_);
  arguments_ = nullptr;
  if (status != DLOP_OK) resource_.failure().raise(status, "its kernel");
  if (!layout_.is_irregular()) return;
  for (const Slot& slot : layout_.outputs()) {
    if (slot.source == Source::Deferred && !slot.allocated) {
      fail(DLOP_FAILED, "its kernel did not allocate the output '{}'", layout_.name_of(slot));
    }
  }
}

void BoundCall::stage_out() {
  // Views come first, since a staged output may be about to overwrite their input.
  for (const Slot& slot : layout_.outputs()) {
    if (slot.source == Source::Absent || slot.source == Source::Viewed || !slot.is_view()) continue;
    DLTensor from = slot.dense;
    from.data = layout_.aliased_by(slot).tensor.dl.data;
    if (!same_elements(from, slot.given)) copy_helper(resource_.site(), &from, &slot.given);
  }
  for (const Slot& slot : layout_.slots()) {
    if (slot.staged && slot.written && element_count(slot.dense) > 0) {
      resource_.backend().copy(resource_, slot.tensor.dl, callers_side(slot));
    }
  }
}

}  // namespace dlop::impl
