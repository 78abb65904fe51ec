#include "host/call_layout.h"

#include <fmt/ranges.h>

#include "host/arguments.h"
#include "host/device.h"

namespace dlop::impl {

using Source = Slot::Source;

void CallLayout::plan(const Op& op, const DlopAttr* attrs, const DlopArguments& arguments,
                      Inference& inference, bool copy_views, bool any_order) {
  forget();
  read_input_shapes(op, arguments, shapes_);
  form_ = &form_for(op, arguments);
  inference.run(*form_, attrs, shapes_, 0);

  const Signature& signature = *form_->parsed;
  const int num_inputs = static_cast<int>(shapes_.size());
  const int num_outputs = static_cast<int>(inference.outputs().size());
  if (arguments.num_outputs > num_outputs) {
    refuse("it has {} output{}; got {}", num_outputs, num_outputs == 1 ? "" : "s", arguments.num_outputs);
  }
  places_ = places_of(signature.inputs, num_inputs);
  slots_.resize(num_inputs + num_outputs);
  first_output_ = slots_.data() + num_inputs;
  device_ = kCpu;
  device_source_ = nullptr;
  for (int i = 0; i < num_inputs + num_outputs; ++i) {
    Slot& slot = slots_[i];
    slot.is_output = i >= num_inputs;
    slot.position = slot.is_output ? i - num_inputs : i;
    slot.spec = slot.is_output ? &spec_at(signature.outputs, slot.position, num_outputs)
                               : &signature.inputs[places_.index(i)];
    slot.written = slot.is_output || slot.spec->has(DLOP_PARAM_MUT);
    slot.source = Source::Absent;
    slot.staged = slot.staged_for_layout = false;
    slot.span = {};
    slot.misalignment = 0;
    slot.tensor = {.struct_size = sizeof(DlopTensor), .format = slot.spec->format};
    if (slot.is_sparse() && !slot.parts) slot.parts = std::make_unique<SparseParts>();
    const DlopTensor* given = slot.is_output
                                  ? tensor_at(arguments.outputs, arguments.num_outputs, slot.position)
                                  : tensor_at(arguments.inputs, arguments.num_inputs, slot.position);
    if (given != nullptr) plan_given(slot, *given);
  }
  plan_order(inference, any_order);
  for (Slot& slot : inputs()) {
    if (slot.source == Source::Given) plan_input(slot, inference);
  }
  for (Slot& slot : outputs()) {
    plan_output(slot, arguments, inference, any_order);
    if (slot.source != Source::Absent && slot.is_view()) plan_view(slot, copy_views);
    if ((slot.source == Source::Allocated || slot.source == Source::Deferred) &&
        arguments.allocate == nullptr) {
      refuse("no tensor was given for the output '{}', and no allocator", name_of(slot));
    }
  }
  summarise();
  num_inputs_ = arguments.num_inputs;
  num_outputs_ = arguments.num_outputs;
  unwanted_ = arguments.unwanted;
}

void CallLayout::plan_given(Slot& slot, const DlopTensor& tensor) {
  if (slot.is_output) {
    check_tensor(tensor, slot.spec->name);
    if (slot.is_sparse() || slot.spec->has(DLOP_PARAM_DATA_DEPENDENT)) {
      refuse("the output '{}' cannot be given, since only the kernel knows its size", name_of(slot));
    }
    if (tensor.format != DLOP_FORMAT_DENSE) {
      refuse("the output '{}' must be dense; got {}", name_of(slot), format_name(tensor.format));
    }
  }
  slot.source = Source::Given;
  slot.memory_device = tensor.dl.device;
  slot.given.assign(tensor.dl);
  slot.given.device = computing_device(tensor.dl.device);
  if (device_source_ == nullptr) {
    device_source_ = &slot;
    device_ = slot.given.device;
  } else if (slot.given.device != device_) {
    refuse("'{}' must be on {}, since '{}' is; got {}", name_of(slot), describe(device_),
           name_of(*device_source_), describe(slot.given.device));
  }

  slot.given_dense = is_dense(slot.given);
  slot.refused_flags = slot.written ? DLOP_TENSOR_READ_ONLY : 0;
  slot.dropped_flags = 0;
  if (!slot.is_sparse()) slot.span = byte_span(slot.given);
  slot.alignment_mask = slot.span.end == 0 ? 0 : element_alignment(tensor.dl.dtype) - 1;
  slot.misalignment = reinterpret_cast<uintptr_t>(slot.given.data) & slot.alignment_mask;
  if (slot.span.end != 0 && tensor.dl.data == nullptr) {
    refuse("'{}' is {}, but its data is null", name_of(slot), describe(slot.given));
  }
  if ((tensor.flags & slot.refused_flags) != 0)
    refuse("'{}' is written, so it must not be read-only", name_of(slot));
  if (slot.written && may_overlap_itself(slot.given)) {
    refuse("'{}' is written, so its elements must not share memory; got {} with strides [{}]", name_of(slot),
           describe(slot.given), fmt::join(slot.given.strides, slot.given.strides + slot.given.ndim, ", "));
  }
}

// The entries of `...` are independent, so an elementwise kernel may take them in the order of their memory.
// A random one may not, since it numbers them.
void CallLayout::plan_order(const Inference& inference, bool any_order) {
  dense_inputs_.clear();
  for (const Slot& slot : inputs())
    dense_inputs_.push_back(slot.source == Source::Given && !slot.is_sparse() ? &slot.given : nullptr);
  order_ = rules::Order();
  const Signature& signature = *form_->parsed;
  const std::span<const int64_t> batch = inference.inputs().batch();
  if (batch.size() < 2 || form_->draws > 0 || !rules::is_elementwise(signature)) return;
  const auto is_batched = [](const Slot& slot) { return slot.written && slot.spec->has(DLOP_PARAM_BATCHED); };
  const auto given = std::ranges::find_if(slots_, [&](const Slot& slot) {
    return is_batched(slot) && slot.source == Source::Given &&
           std::ranges::equal(shape_of(slot.given), batch);
  });
  if (given != slots_.end()) {
    order_ = rules::Order::of(given->given);
  } else if (const auto made = std::ranges::find_if(slots_, is_batched); made != slots_.end() && any_order) {
    order_ = rules::output_order(signature, *made->spec, 0, batch, dense_inputs_);
  }
}

// Settles what the kernel sees of a slot whose `broadcast` is set.
void CallLayout::plan_kernel_view(Slot& slot) const {
  if (slot.spec->has(DLOP_PARAM_BATCHED) && !order_.is_row_major()) {
    order_.permute(slot.broadcast);
    slot.dropped_flags = DLOP_TENSOR_VOUCHED;
  }
  slot.dense.assign_dense(slot.broadcast.device, slot.broadcast.dtype, shape_of(slot.broadcast));
  bool fits = slot.is_sparse() || is_dense(slot.broadcast);
  if (!slot.spec->order.empty()) {
    const rules::Order wanted = rules::Order::declared(*slot.spec, slot.dense.ndim);
    wanted.lay_out(slot.dense);
    View seen = slot.broadcast;
    wanted.permute(seen);
    fits = is_dense(seen);
  }
  if (fits) std::copy_n(slot.dense.strides, slot.dense.ndim, slot.broadcast.strides);
  const bool takes_strides = (form_->flags & DLOP_OP_STRIDED) != 0 && slot.spec->order.empty();
  slot.staged_for_layout =
      slot.source != Source::Deferred && (slot.misalignment != 0 || !(fits || takes_strides));
  slot.set_staged(slot.staged_for_layout);
}

void CallLayout::plan_input(Slot& slot, const Inference& inference) {
  slot.broadcast = slot.given;
  if (slot.spec->has(DLOP_PARAM_BATCHED)) {
    const auto batch = inference.inputs().batch();
    const auto core = shape_of(slot.given).subspan(inference.inputs().batch_rank(slot.position));
    if (batch.size() + core.size() > DLOP_MAX_RANK) {
      refuse("'{}' would have more than {} dimensions once broadcast", name_of(slot), DLOP_MAX_RANK);
    }
    std::array<int64_t, DLOP_MAX_RANK> sizes;
    auto* const end = std::ranges::copy(core, std::ranges::copy(batch, sizes.begin()).out).out;
    const std::span<const int64_t> shape(sizes.begin(), end);
    if (!std::ranges::equal(shape, shape_of(slot.given))) {
      slot.broadcast.broadcast_to(shape);
      check_layout(slot.broadcast, slot.spec->name);
      const bool stretched = element_count(slot.broadcast) != element_count(slot.given);
      if (stretched) slot.dropped_flags = DLOP_TENSOR_VOUCHED;
      if (slot.written && stretched) {
        refuse("'{}' is written, so it cannot be broadcast and must be {}; got {}", name_of(slot),
               describe(slot.broadcast), describe(slot.given));
      }
    }
  }
  plan_kernel_view(slot);
}

void CallLayout::plan_output(Slot& slot, const DlopArguments& arguments, const Inference& inference,
                             bool any_order) {
  const TensorSpec& spec = *slot.spec;
  const DlopShape& shape = inference.outputs()[slot.position];
  const bool unwanted = ((arguments.unwanted >> (&spec - form_->parsed->outputs.data())) & 1) != 0;
  if (unwanted && !spec.has(DLOP_PARAM_OPTIONAL)) refuse("the output '{}' is not optional", spec.name);
  if (unwanted || shape.ndim < 0) {
    if (slot.source != Source::Given) return;
    refuse("a tensor was given for the output '{}', which {}", name_of(slot),
           unwanted ? "is marked as unwanted" : "these inputs do not produce");
  }

  View wanted(nullptr, device_, shape.dtype, {shape.dims, static_cast<size_t>(shape.ndim)});
  slot.open_dimension = -1;
  for (int i = 0; i < shape.ndim; ++i) {
    if (DLOP_DIM_IS_NUMBER(shape.dims[i])) continue;
    slot.open_dimension = i;
    slot.open_symbol = shape.dims[i];
    wanted.shape[i] = slot.open_bound = inference.table().node(shape.dims[i])->a;
    wanted.set_dense_strides();
  }
  check_layout(wanted, spec.name);
  if (slot.source != Source::Given) {
    slot.source = slot.is_sparse() || slot.open_dimension >= 0 ? Source::Deferred : Source::Allocated;
    slot.given = wanted;
    if (any_order && slot.source == Source::Allocated) {
      const int item = places_of(form_->parsed->outputs, outputs().size()).item(slot.position);
      const rules::Order order =
          rules::output_order(*form_->parsed, spec, item, shape_of(wanted), dense_inputs_);
      if (!order.is_row_major()) order.lay_out(slot.given);
    }
  } else if (slot.given.dtype != wanted.dtype ||
             !std::ranges::equal(shape_of(slot.given), shape_of(wanted))) {
    refuse("the output '{}' must be {}; got {}", name_of(slot), describe(wanted), describe(slot.given));
  }
  slot.broadcast = slot.given;
  plan_kernel_view(slot);
}

void CallLayout::plan_view(Slot& slot, bool copy_views) {
  Slot& input = aliased_by(slot);
  if (byte_count(input.dense) != byte_count(slot.dense)) {
    refuse("'{}' is a view of '{}', so must have as many bytes as {}; got {}", name_of(slot), name_of(input),
           describe(input.dense), describe(slot.dense));
  }
  const bool dense = is_dense(input.broadcast);
  if (!dense) input.set_staged(input.staged_for_layout = true);
  // The same size of element keeps the view aligned for whatever address the input has next time.
  const bool fits =
      input.misalignment == 0 && element_alignment(slot.dense.dtype) <= element_alignment(input.dense.dtype);
  if (slot.source == Source::Allocated && dense && fits && !copy_views) slot.source = Source::Viewed;
  slot.staged_for_layout = false;
  slot.set_staged(false);
}

void CallLayout::summarise() {
  filled_.clear();
  written_.clear();
  kernel_tensors_.clear();
  allocates_ = staged_for_overlap_ = irregular_ = false;
  // An op that declares nothing to write runs for its effects.
  needs_kernel_ = form_->num_outputs == 0 && !rules::any_has(rules::inputs_of(*form_), DLOP_PARAM_MUT);
  plain_ = true;
  for (Slot& slot : slots_) {
    kernel_tensors_.push_back(slot.source == Source::Absent ? nullptr : &slot.tensor);
    if (slot.source == Source::Absent) continue;
    if (slot.span.end != 0) {
      filled_.push_back(&slot);
      if (slot.written) written_.push_back(&slot);
    }
    allocates_ |= slot.source == Source::Allocated || slot.source == Source::Deferred;
    irregular_ |= slot.is_sparse() || slot.source == Source::Deferred;
    needs_kernel_ |=
        slot.source == Source::Deferred || (slot.written && !slot.is_view() && element_count(slot.dense) > 0);
    plain_ &= slot.source == Source::Given && !slot.staged && !slot.is_sparse() && !slot.is_view();
  }
  plain_ &= needs_kernel_;
  reaching_.reserve(filled_.size());
}

std::string CallLayout::name_of(const Slot& slot) const {
  return slot.is_output ? name_at(form_->parsed->outputs, slot.position, slots_.size() - shapes_.size())
                        : name_at(form_->parsed->inputs, slot.position, shapes_.size());
}

}  // namespace dlop::impl
