#include "call.h"

#include <algorithm>

namespace dlop::torch {

Call::Call(const DlopOp& op)
    : op_(op), takes_unwanted_(rules::any_has(rules::outputs_of(op), DLOP_PARAM_OPTIONAL)) {}

void Call::read(const Boxed* stack) {
  for (const DlopParam* param : std::span(op_.inputs, op_.num_inputs)) {
    const Boxed value = *stack++;
    if (rules::has(*param, DLOP_PARAM_VARIADIC)) {
      unbox_list(value, [&](Boxed item) { inputs_.emplace_back(unbox_tensor(item)); });
    } else {
      inputs_.emplace_back(rules::has(*param, DLOP_PARAM_OPTIONAL) ? unbox_optional_tensor(value)
                                                                   : unbox_tensor(value));
    }
  }
  attributes_.read(op_, stack);
  stack += op_.num_attrs;
  if (op_.draws > 0) {
    key_ = Operand(unbox_tensor(*stack++));
    first_ = *stack++;
  }
  if (takes_unwanted_) unwanted_ = *stack;
  attributes_.validate(op_);  // last, so that a refusal leaks nothing from the stack
}

const DlopTensor* Call::view(Operand& operand, const char* name, bool written) const {
  try {
    return operand.view(written);
  } catch (const host::Error& error) {
    fail(error.status(), std::string(op_.name) + ": '" + name + "' " + error.what());
  }
}

DlopRandomKey Call::random_key(DLDevice device) {
  const DlopTensor* key = view(key_, "key", false);
  if (key == nullptr || key->format != DLOP_FORMAT_DENSE || key->dl.dtype.code != kDLInt ||
      key->dl.dtype.bits != 64 || key->dl.ndim != 1 || key->dl.shape[0] != 2 || key->dl.strides[0] != 1 ||
      key->dl.device.device_type != device.device_type || key->dl.device.device_id != device.device_id) {
    fail(DLOP_INVALID_ARGUMENT,
         std::string(op_.name) + ": 'key' must be a dense i64[2] on the inputs' device");
  }
  return key_in(key->dl, first_);
}

DlopStatus Call::allocate_output(void* self, int32_t output, DlopPart part, DLTensor* tensor) try {
  std::vector<OutputParts>& parts = static_cast<Call*>(self)->parts_;
  if (output >= std::ssize(parts)) parts.resize(output + 1);
  Tensor& made = parts[output][part];
  made = allocate(*tensor);
  return made != nullptr ? DLOP_OK : DLOP_OUT_OF_MEMORY;
} catch (const std::exception&) {
  return DLOP_FAILED;
}

void Call::run() {
  DLDevice device{kDLCPU, 0};
  for (Operand& input : inputs_) {
    const DlopParam* param = &rules::param_at(rules::inputs_of(op_), views_.size(), inputs_.size());
    const DlopTensor* tensor =
        views_.emplace_back(view(input, param->name, rules::has(*param, DLOP_PARAM_MUT)));
    if (tensor != nullptr && device.device_type == kDLCPU) device = tensor->dl.device;
  }
  if (!bound_) {
    bound_.emplace(services_.context(), op_, attributes_.all());
  } else if (op_.num_attrs > 0) {
    bound_->rebind(attributes_.all());
  }

  const DlopRandomKey key = op_.draws > 0 ? random_key(device) : DlopRandomKey{};
  services_.begin_call();
  bound_->run({.struct_size = sizeof(DlopArguments),
               .inputs = views_.data(),
               .num_inputs = static_cast<int32_t>(views_.size()),
               .unwanted = unwanted_,
               .allocate = allocate_output,
               .allocate_context = this,
               .stream = device.device_type == kDLCPU ? nullptr : ask(shim.cuda_stream, device.device_id),
               .random = op_.draws > 0 ? &key : nullptr});
  const DlopResult& result = bound_->result();
  parts_.resize(result.num_outputs);
  for (int i = 0; i < result.num_outputs; ++i) {
    outputs_.push_back(result.outputs[i] != nullptr ? assemble(*result.outputs[i], parts_[i]) : nullptr);
  }
}

void Call::write(Boxed* stack) {
  for (int i = 0; i < op_.num_outputs; ++i) {
    const rules::Positions own = rules::Places(rules::outputs_of(op_), outputs_.size()).of(i);
    if (rules::has(*op_.outputs[i], DLOP_PARAM_VARIADIC)) {
      std::vector<Boxed> items;
      for (const int at : own) items.push_back(box(std::move(outputs_[at])));
      stack[i] = box_list(items);
    } else {
      stack[i] = box(std::move(outputs_[own.front()]));
    }
  }
}

void Call::clear() {
  inputs_.clear();
  key_ = Operand(nullptr);
  views_.clear();
  parts_.clear();
  outputs_.clear();
}

}  // namespace dlop::torch
