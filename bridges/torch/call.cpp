#include "call.h"

#include <algorithm>

namespace dlop::torch {

Call::Call(const DlopOp& op)
    : op_(op), takes_unwanted_(rules::any_has(rules::outputs_of(op), DLOP_PARAM_OPTIONAL)) {}

void Call::read(const Boxed* stack) {
  std::optional<std::pair<const char*, size_t>> first_list, odd_list;
  for (const DlopParam* param : std::span(op_.inputs, op_.num_inputs)) {
    const Boxed value = *stack++;
    const size_t before = inputs_.size();
    if (rules::has(*param, DLOP_PARAM_VARIADIC)) {
      unbox_list(value, [&](Boxed item) { inputs_.emplace_back(unbox_tensor(item)); });
      const std::pair own(param->name, inputs_.size() - before);
      if (!first_list) first_list = own;
      if (!odd_list && own.second != first_list->second) odd_list = own;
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

  // These come last, so that a refusal leaks nothing from the stack.
  attributes_.validate(op_);
  if (first_list && odd_list) {
    fail(DLOP_INVALID_ARGUMENT, std::string(op_.name) + ": '" + odd_list->first + "' must have " +
                                    std::to_string(first_list->second) + " arrays, as '" + first_list->first +
                                    "' has; got " + std::to_string(odd_list->second));
  }
}

DlopTensor* Call::view(Operand& operand, const char* name, bool written) const {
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

host::BoundCall& Call::bind(const std::shared_ptr<const Constant>& constant, uint64_t identity) {
  std::optional<host::BoundCall>* bound = &bound_;
  if (constant != nullptr) {
    // Slices of a constant could be without number.
    constexpr size_t kMostKept = 4096;
    if (by_constant_.size() >= kMostKept && !by_constant_.contains(identity))
      by_constant_.erase(by_constant_.begin());
    bound = &by_constant_.try_emplace(identity, constant, std::nullopt).first->second.second;
  }
  if (!*bound) {
    host::check(dlop_allow_any_order(bound->emplace(services_.context(), op_, attributes_.all()).get(), 1));
  } else if (op_.num_attrs > 0) {
    (*bound)->rebind(attributes_.all());
  }
  return **bound;
}

void Call::drop_dead_constants() {
  std::erase_if(by_constant_, [](const auto& entry) { return entry.second.first.expired(); });
}

void Call::run() {
  DLDevice device{kDLCPU, 0};
  std::shared_ptr<const Constant> largest;
  uint64_t identity = 0;
  const rules::Places places(rules::inputs_of(op_), inputs_.size());
  for (Operand& input : inputs_) {
    const DlopParam& param = *op_.inputs[places.index(views_.size())];
    const bool written = rules::has(param, DLOP_PARAM_MUT);
    DlopTensor* tensor = view(input, param.name, written);
    views_.push_back(tensor);
    if (tensor == nullptr) continue;
    if (device.device_type == kDLCPU) device = tensor->dl.device;
    std::shared_ptr<const Constant> constant = vouch(*tensor);
    if (written) tensor->flags &= ~DLOP_TENSOR_VOUCHED;
    if (constant == nullptr || written) continue;
    if (largest == nullptr || constant->end - constant->begin > largest->end - largest->begin) {
      largest = std::move(constant);
      identity = tensor->identity;
    }
  }
  host::BoundCall& bound = bind(largest, identity);

  const DlopRandomKey key = op_.draws > 0 ? random_key(device) : DlopRandomKey{};
  services_.begin_call();
  bound.run({.struct_size = sizeof(DlopArguments),
             .inputs = views_.data(),
             .num_inputs = static_cast<int32_t>(views_.size()),
             .unwanted = unwanted_,
             .allocate = allocate_output,
             .allocate_context = this,
             .stream = device.device_type == kDLCPU ? nullptr : ask(shim.cuda_stream, device.device_id),
             .random = op_.draws > 0 ? &key : nullptr});
  const DlopResult& result = bound.result();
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
