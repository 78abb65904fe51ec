#include "fuser/executor.h"

#include "base/huge_pages.h"

namespace dlop::impl::fuser {

void Executor::begin(const DlopStep& step, const Binding& binding, const Program& program,
                     int32_t given_buffers) {
  step_ = &step;
  binding_ = &binding;
  program_ = &program;
  if (held_.size() < program.uses.size()) held_.resize(program.uses.size());
  for (size_t i = 0; i < program.uses.size(); ++i) held_[i].uses = program.uses[i];
  buffers_.assign(given_buffers, {});
}

void Executor::give(Value value, const DlopTensor& tensor, int32_t buffer, bool owned) {
  Held& held = held_[value];
  held.view.assign(tensor.dl);
  const View& type = *binding_->type(value);
  if (!std::ranges::equal(shape_of(held.view), shape_of(type)))
    held.view.assign_dense(held.view.device, type.dtype, shape_of(type));
  held.view.data = first_element(tensor.dl);
  held.tensor = tensor;
  held.tensor.struct_size = sizeof tensor;
  held.tensor.dl = held.view;
  held.buffer = buffer;
  buffers_[buffer] = {.values = 1, .owned = owned && (tensor.flags & DLOP_TENSOR_READ_ONLY) == 0};
}

void Executor::give_zeros(Value value) {
  allocate(value);
  const View& view = held_[value].view;
  if (element_count(view) > 0) resource_.backend().zero(resource_, view.data, byte_count(view));
}

void Executor::make_dense(Value value) {
  View view = held_[value].view;
  if (is_dense(view)) return;
  const bool keeps_order =
      any_order_ && std::ranges::all_of(program_->instructions, [&](const Instruction& each) {
        return each.node == nullptr || std::ranges::count(each.inputs, value) == 0 ||
               (each.node->op->draws == 0 && rules::keeps_order(*each.node->op->parsed));
      });
  const rules::Order order = keeps_order ? rules::Order::of(view) : rules::Order(view.ndim);
  order.permute(view);
  if (!is_dense(view)) copy_out(value, order);
}

void Executor::copy_out(Value value, const rules::Order& order) {
  const View from = held_[value].view;
  const int32_t old = held_[value].buffer;
  View layout = *binding_->type(value);
  if (!order.is_row_major()) order.lay_out(layout);
  allocate(value, layout);
  copy_helper(resource_.site(), &from, &held_[value].view);
  leave(old);
}

void Executor::place(Value value, const View& layout, void* data, int32_t buffer) {
  Held& held = held_[value];
  held.view = layout;
  held.view.data = data;
  held.tensor = {.struct_size = sizeof(DlopTensor), .dl = held.view};
  held.buffer = buffer;
  ++buffers_[buffer].values;
}

void Executor::allocate(Value value, View tensor) {
  const auto buffer = static_cast<int32_t>(buffers_.size());
  buffers_.push_back({.owned = true});
  const int64_t bytes = byte_count(tensor);
  const DlopStatus status = step_->allocate(step_->allocate_context, buffer, &tensor);
  if (status != DLOP_OK || (tensor.data == nullptr && bytes > 0))
    fail(status != DLOP_OK ? status : DLOP_OUT_OF_MEMORY, "cannot allocate {}", describe(tensor));
  if (tensor.device.device_type == kDLCPU) advise_huge_pages(tensor.data, bytes);
  place(value, tensor, tensor.data, buffer);
}

void Executor::leave(int32_t buffer) {
  if (--buffers_[buffer].values == 0 && step_->release != nullptr)
    step_->release(step_->allocate_context, buffer);
}

View Executor::layout_of(const Instruction& instruction, size_t output) {
  View layout = *binding_->type(instruction.outputs[output]);
  if (!any_order_ || layout.ndim < 2) return layout;
  models_.clear();
  for (const Value input : instruction.inputs)
    models_.push_back(input != kAbsent ? &held_[input].view : nullptr);
  const Node& node = *instruction.node;
  const rules::Order order =
      rules::output_order(*node.op->parsed, node.output_spec(output), 0, shape_of(layout), models_);
  if (!order.is_row_major()) order.lay_out(layout);
  return layout;
}

bool Executor::can_reuse(Value input, View layout) const {
  if (input == kAbsent) return false;
  const Held& held = held_[input];
  layout.data = held.view.data;
  return held.uses == 1 && buffers_[held.buffer].owned && buffers_[held.buffer].values == 1 &&
         held.view.dtype == layout.dtype && std::ranges::equal(shape_of(held.view), shape_of(layout)) &&
         same_elements(held.view, layout);
}

void Executor::make_view(Value input, Value output) {
  const Held& held = held_[input];
  const View& type = *binding_->type(output);
  if (type.dtype == held.view.dtype && std::ranges::equal(shape_of(type), shape_of(held.view))) {
    place(output, held.view, held.view.data, held.buffer);
  } else if (type.dtype == held.view.dtype && is_dense(held.view)) {
    place(output, type, held.view.data, held.buffer);
  } else {
    allocate(output);
    const View to(held_[output].view.data, type.device, held.view.dtype, shape_of(held.view));
    copy_helper(resource_.site(), &held.view, &to);
  }
}

// The host copies the view of an input that is not dense, though nothing here reads the copy.
DlopStatus Executor::allocate_view(void* self, int32_t /*output*/, DlopPart /*part*/, DLTensor* tensor) {
  DlopOpResource& table = static_cast<Executor*>(self)->resource_.table();
  return table.workspace(&table, byte_count(*tensor), &tensor->data);
}

// The host would copy the input of a view that is not row-major. If the op treats each element alone, it gets
// all its tensors with their dimensions in that input's order.
void Executor::hide_order(const Instruction& instruction) {
  const Op& op = *instruction.node->op;
  const auto view = std::ranges::find_if(op.parsed->outputs, [](auto& y) { return y.has(DLOP_PARAM_VIEWS); });
  if (view == op.parsed->outputs.end() || op.draws > 0 || !rules::has_only_elements(*op.parsed)) return;
  const DlopTensor* base = arguments_[view->alias];
  const auto is_whole = [&](const DlopTensor* each) {
    return each == nullptr || std::ranges::equal(shape_of(each->dl), shape_of(base->dl));
  };
  if (base == nullptr || is_dense(base->dl) || !std::ranges::all_of(arguments_, is_whole)) return;
  const rules::Order order = rules::Order::of(base->dl);
  permuted_.resize(arguments_.size());
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (arguments_[i] == nullptr) continue;
    Held& each = permuted_[i];
    each.view.assign(arguments_[i]->dl);
    order.permute(each.view);
    each.tensor = {.struct_size = sizeof(DlopTensor),
                   .dl = each.view,
                   .flags = arguments_[i]->flags & DLOP_TENSOR_READ_ONLY};
    arguments_[i] = &each.tensor;
  }
}

void Executor::call(const Instruction& instruction, const DlopRandomKey& key) {
  const Node& node = *instruction.node;
  arguments_.clear();
  for (const Value input : instruction.inputs)
    arguments_.push_back(input != kAbsent ? &held_[input].tensor : nullptr);
  for (size_t i = 0; i < instruction.outputs.size(); ++i) {
    const Value output = instruction.outputs[i];
    const TensorSpec& spec = node.output_spec(i);
    const bool is_written = output != kAbsent && !spec.has(DLOP_PARAM_VIEWS);
    arguments_.push_back(is_written ? &held_[output].tensor : nullptr);
    if (!is_written) continue;
    const Value input = spec.has(DLOP_PARAM_REUSES) ? instruction.inputs[spec.alias] : kAbsent;
    const View layout = layout_of(instruction, i);
    if (can_reuse(input, layout)) {
      place(output, layout, held_[input].view.data, held_[input].buffer);
    } else {
      allocate(output, layout);
    }
  }
  hide_order(instruction);
  DlopRandomKey own = key;
  own.offset += uint64_t{4} * node.first_draw;
  const auto num_inputs = static_cast<int32_t>(instruction.inputs.size());
  instruction.call->run({.struct_size = sizeof(DlopArguments),
                         .inputs = arguments_.data(),
                         .outputs = arguments_.data() + num_inputs,
                         .num_inputs = num_inputs,
                         .num_outputs = static_cast<int32_t>(instruction.outputs.size()),
                         .unwanted = instruction.unwanted,
                         .allocate = allocate_view,
                         .allocate_context = this,
                         .stream = step_->stream,
                         .random = &own});
}

void Executor::run(const DlopRandomKey& key) {
  for (const Instruction& instruction : program_->instructions) {
    const std::vector<Value>& outputs = instruction.outputs;
    if (const Node* node = instruction.node) {
      try {
        if (instruction.call != nullptr) call(instruction, key);
        for (size_t i = 0; i < outputs.size(); ++i) {
          const TensorSpec& spec = node->output_spec(i);
          if (outputs[i] != kAbsent && spec.has(DLOP_PARAM_VIEWS))
            make_view(instruction.inputs[spec.alias], outputs[i]);
        }
      } catch (const Error&) {
        rethrow_about(node->subject());
      }
    } else {
      allocate(outputs[0]);
      if (!instruction.inputs.empty())
        sum_helper(resource_.site(), &held_[instruction.inputs[0]].view, &held_[outputs[0]].view);
    }
    resource_.finish();
    for (const Value output : outputs) {
      if (output != kAbsent && held_[output].uses == 0) leave(held_[output].buffer);
    }
    for (const Value input : instruction.inputs) {
      if (input != kAbsent && --held_[input].uses == 0) leave(held_[input].buffer);
    }
  }
}

DlopStepTensor Executor::result(Value value) const {
  if (binding_->type(value) == nullptr) return {nullptr, -1};
  return {&held_[value].view, held_[value].buffer};
}

}  // namespace dlop::impl::fuser
