#include "call.h"

#include <algorithm>

#include "device_run.h"
#include "rules.h"
#include "rules/wiring.h"
#include "torch_runtime.h"

namespace dlop::python {
namespace {

using rules::has;
using rules::inputs_of;
using rules::outputs_of;
using rules::param_at;

// Never freed: a daemon thread may be in a call when static objects are destroyed.
Pool<CallMemory>& idle_memory = *new Pool<CallMemory>;

bool is_absent(nb::handle value) { return !value.is_valid() || value.is_none(); }

// Gathers `item(index)` as users get it: a list for a variadic parameter, and a tuple for several.
template <typename Item>
nb::object gather(rules::Params params, int count, Item item) {
  if (params.size() == 1 && !has(*params[0], DLOP_PARAM_VARIADIC | DLOP_PARAM_SAVED)) return item(0);
  nb::list results;
  for (int i = 0; i < std::ssize(params); ++i) {
    if (has(*params[i], DLOP_PARAM_SAVED)) continue;
    nb::list own;
    for (const int position : rules::Places(params, count).of(i)) own.append(item(position));
    results.append(has(*params[i], DLOP_PARAM_VARIADIC) ? nb::object(own) : nb::object(own[0]));
  }
  if (results.empty()) return nb::none();
  return results.size() == 1 ? nb::object(results[0]) : nb::tuple(results);
}

// Bit i is set if a backward takes grad_new_<input i>.
uint64_t writes_with_gradients(const DlopOp& op) {
  uint64_t inputs = 0;
  for (const DlopOp* form = &op; form != nullptr; form = form->next_form) {
    for (const auto [role, index] :
         std::span(form->backward_inputs, form->backward ? form->backward->num_inputs : 0)) {
      if (role == DLOP_WIRE_OUTPUT_GRAD && index >= op.num_outputs)
        inputs |= uint64_t{1} << (index - op.num_outputs);
    }
  }
  return inputs;
}

}  // namespace

int count_output_grads(const DlopOp& op) {
  return count_visible_outputs(op) + std::popcount(writes_with_gradients(op));
}

int count_visible_outputs(const DlopOp& op) {
  return static_cast<int>(
      std::ranges::count_if(outputs_of(op), [](auto* param) { return !has(*param, DLOP_PARAM_SAVED); }));
}

void TensorList::add(Operand* operand) {
  operands.push_back(operand);
  tensors.push_back(operand != nullptr ? &operand->tensor : nullptr);
}

void TensorList::clear() {
  operands.clear();
  tensors.clear();
}

Call::Call(const DlopOp& op, BoundCallPool& pool) : op_(op), pool_(&pool), memory_(idle_memory.take()) {}

Call::~Call() {
  // First, while the operands still keep alive the Constant that may own the pool.
  if (bound_ != nullptr) pool_->give_back(std::move(bound_));
  CallMemory& memory = *memory_;
  for (Operand* operand : memory.operands) operand->clear();
  memory.operands.clear();
  memory.inputs.clear();
  memory.copies.clear();
  memory.outputs.clear();
  memory.output_grads.clear();
  memory.attributes.clear();
  memory.made.clear();
  idle_memory.give_back(std::move(memory_));
}

void Call::add(TensorList& list, nb::handle value, const char* name, Access access) {
  if (is_absent(value)) {
    fingerprint_ = mix(fingerprint_, 1);
    return list.add(nullptr);
  }
  CallMemory& memory = *memory_;
  if (memory.operands.size() == memory.store.size()) memory.store.push_back(std::make_unique<Operand>());
  Operand& operand = *memory.operands.emplace_back(memory.store[memory.operands.size()].get());
  list.add(&operand);
  try {
    operand.view(value, access);
    if (!operand.tracked && operand.tensor.dl.device.device_type != kDLCPU) join_queue(operand);
  } catch (const nb::python_error& error) {
    blame(error, op_.name, name);
  }
  if (operand.tracked) {
    if (tracked_ == nullptr) tracked_ = name;
    return;
  }

  const DLTensor& dl = operand.tensor.dl;
  uint64_t fingerprint = dl.dtype.code << 8 | dl.dtype.bits;
  for (int i = 0; i < dl.ndim; ++i) fingerprint = mix(fingerprint, dl.shape[i]);
  if (operand.is_sparse()) fingerprint = mix(fingerprint, size_in_bytes(*operand.tensor.values));
  fingerprint_ = mix(fingerprint_, fingerprint);
  if (operand.constant != nullptr &&
      (largest_constant_ == nullptr ||
       size_in_bytes(operand.values().tensor.dl) > size_in_bytes(largest_constant_->values().tensor.dl))) {
    largest_constant_ = &operand;
  }
}

void Call::join_queue(const Operand& operand) {
  const nb::handle array = operand.values().array;
  if (on_device_ == nullptr) {
    queue_ = operand.kind->queue(operand.tensor.dl.device, array);
    on_device_ = &operand;
  } else if (!array.type().is(on_device_->values().array.type()) &&
             operand.kind->queue(operand.tensor.dl.device, array) != queue_) {
    refuse(
        "is a %U, whose library works on another stream than that of the %U before it; convert one of them",
        name_of_type(array).ptr(), name_of_type(on_device_->values().array).ptr());
  }
}

// A list is as long as the outputs' lists, unless it is `like_inputs`.
void Call::add_all(TensorList& list, const DlopParam& param, nb::handle value, const char* name,
                   Access access, bool like_inputs) {
  if (!has(param, DLOP_PARAM_VARIADIC)) return add(list, value, name, access);
  const bool is_input = &list == &memory_->inputs;
  const size_t length = like_inputs ? list_length_ : rules::Places(outputs_of(op_), num_outputs()).length();
  if (is_absent(value) && !is_input) {
    for (size_t i = 0; i < length; ++i) list.add(nullptr);
    return;
  }
  if (is_absent(value) || (!PyList_Check(value.ptr()) && !PyTuple_Check(value.ptr()))) {
    refuse("%s: '%s' must be a list of arrays; got %V", op_.name, name,
           value.is_valid() ? name_of_type(value).ptr() : nullptr, "nothing");
  }
  const nb::tuple items(value);
  if (is_input && first_list_ == nullptr) {
    const size_t least = has(param, DLOP_PARAM_MAY_BE_EMPTY) ? 0 : 1;
    if (items.size() < least || items.size() > rules::kMaxListLength)
      refuse("%s: '%s' must have %zu to %d arrays; got %zu", op_.name, name, least, rules::kMaxListLength,
             items.size());
    first_list_ = name;
    list_length_ = items.size();
  } else if (items.size() != length) {
    if (!is_input) refuse("%s: '%s' must have %zu arrays; got %zu", op_.name, name, length, items.size());
    refuse("%s: '%s' must have %zu arrays, as '%s' has; got %zu", op_.name, name, length, first_list_,
           items.size());
  }
  for (const nb::handle item : items) add(list, item, name, access);
}

// `name` is null to use each output's own. Returns the values that are left.
PyObject* const* Call::add_visible(TensorList& list, PyObject* const* values, const char* name,
                                   Access access) {
  for (const DlopParam* param : outputs_of(op_)) {
    add_all(list, *param, has(*param, DLOP_PARAM_SAVED) ? nullptr : *values++,
            name != nullptr ? name : param->name, access, false);
  }
  return values;
}

void Call::read_arguments(PyObject* const* values, bool writes) {
  for (const DlopParam* param : inputs_of(op_)) {
    add_all(memory_->inputs, *param, *values++, param->name,
            writes && has(*param, DLOP_PARAM_MUT) ? Access::kWrite : Access::kRead, true);
  }
  if (op_.num_attrs > 0) memory_->attributes.read(op_, values);
}

void Call::read_out(nb::handle out) {
  if (is_absent(out)) return;
  const int wanted = count_visible_outputs(op_);
  PyObject* single = out.ptr();
  const bool several = PyTuple_Check(single);
  const Py_ssize_t given = several ? NB_TUPLE_GET_SIZE(single) : 1;
  if (given != wanted) {
    refuse("%s: 'out' must have one entry for each of the op's %d outputs; got %zd", op_.name, wanted, given);
  }
  std::vector<PyObject*> entries(several ? given : 0);
  for (Py_ssize_t i = 0; i < std::ssize(entries); ++i) entries[i] = NB_TUPLE_GET_ITEM(single, i);
  add_visible(memory_->outputs, several ? entries.data() : &single, "out", Access::kWrite);
}

void Call::read_output_grads(PyObject* const* values) {
  values = add_visible(memory_->output_grads, values, nullptr, Access::kRead);
  const uint64_t taken = writes_with_gradients(op_);
  for (int i = 0; taken != 0 && i < op_.num_inputs; ++i) {
    const DlopParam& param = *op_.inputs[i];
    if (has(param, DLOP_PARAM_MUT))
      add_all(memory_->output_grads, param, (taken >> i & 1) != 0 ? *values++ : nullptr, param.name,
              Access::kRead, true);
  }
}

void Call::read_key(nb::handle key) {
  if (is_absent(key)) return;
  try {
    const nb::object words = imported("dlop._core.random", "checked_key")(key);
    key_ = {nb::cast<uint64_t>(words[0]), nb::cast<uint64_t>(words[1]), nb::cast<uint64_t>(words[2])};
  } catch (const nb::python_error& error) {
    blame(error, op_.name, "key");
  }
}

bool Call::has_required_inputs() const {
  const std::vector<Operand*>& inputs = memory_->inputs.operands;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] == nullptr && !has(param_at(inputs_of(op_), i, inputs.size()), DLOP_PARAM_OPTIONAL))
      return false;
  }
  return true;
}

bool Call::has_kind(const ArrayKind& kind) const {
  return std::ranges::any_of(memory_->operands,
                             [&](const Operand* operand) { return operand->kind == &kind; });
}

bool Call::reads_frozen() const {
  const auto is_torch = [](const Operand* operand) { return operand->kind == &torch_kind(); };
  return std::ranges::all_of(memory_->operands, is_torch) &&
         std::ranges::any_of(memory_->operands, [](const Operand* operand) {
           return operand->constant == nullptr && TorchRuntime::get().is_constant(operand->tensor.dl.data);
         });
}

int Call::num_outputs() const {
  if (!rules::any_has(outputs_of(op_), DLOP_PARAM_VARIADIC)) return op_.num_outputs;
  return output_count(op_, memory_->attributes.all().data(), memory_->inputs.size());
}

void Call::bind() {
  if (largest_constant_ != nullptr) pool_ = &largest_constant_->constant->pools[&op_];
  bound_ = pool_->take();
  bound_->bind(op_, memory_->attributes.all());
  fingerprint_ = mix(fingerprint_, memory_->attributes.fingerprint());
}

DlopArguments Call::arguments(const TensorList& inputs, const TensorList& outputs) const {
  return {.struct_size = sizeof(DlopArguments),
          .inputs = inputs.tensors.data(),
          .outputs = outputs.tensors.data(),
          .num_inputs = inputs.size(),
          .num_outputs = outputs.size(),
          .stream = queue_.stream,
          .random = key_ ? &*key_ : nullptr};
}

DlopError* Call::run(const DlopArguments& forward, const DlopArguments* gradients, uint64_t fingerprint) {
  if (on_device_ == nullptr) return bound_->run(forward, gradients, fingerprint);
  DeviceRun scope(*bound_, *on_device_);
  DlopError* error = bound_->run(forward, gradients, fingerprint);
  return queue_.ordered ? error : scope.wait(error);
}

const DlopResult& Call::run_forward(const TensorList& inputs, bool keep_saved) {
  CallMemory& memory = *memory_;
  DlopArguments forward = arguments(inputs, memory.outputs);
  if (!keep_saved) forward.unwanted = rules::needless_outputs(op_, 0);
  memory.made.prepare(forward, *bound_, op_, outputs_of(op_), num_outputs(), memory.operands);
  DlopError* error = run(forward, nullptr, fingerprint_);
  const DlopResult& result = *dlop_result(bound_->get());
  if (result.form != nullptr || result.partial != 0) mark_written(inputs);
  if (error != nullptr) memory.made.raise(error);
  return result;
}

void Call::mark_written(const TensorList& inputs) {
  const auto mark = [](const Operand* operand) {
    if (operand != nullptr) operand->kind->mark_written(operand->values().array);
  };
  for (int i = 0; i < op_.num_inputs; ++i) {
    if (!has(*op_.inputs[i], DLOP_PARAM_MUT)) continue;
    for (const int at : rules::Places(inputs_of(op_), inputs.size()).of(i)) mark(inputs.operands[at]);
  }
  for (const Operand* operand : memory_->outputs.operands) mark(operand);
}

nb::object Call::output(const TensorList& inputs, const DlopResult& result, size_t index) {
  if (result.outputs[index] == nullptr) return nb::none();
  const std::vector<Operand*>& given = memory_->outputs.operands;
  if (index < given.size() && given[index] != nullptr) return given[index]->array;
  const DlopParam& param = param_at(outputs_of(*result.form), index, result.num_outputs);
  const bool views_one = has(param, DLOP_PARAM_VIEWS) && !has(param, DLOP_PARAM_VARIADIC);
  const Operand* base =
      views_one ? inputs.operands[rules::Places(inputs_of(op_), inputs.size()).of(param.alias).front()]
                : nullptr;
  return memory_->made.take(index, *result.outputs[index], base);
}

nb::object Call::forward() {
  bind();
  const DlopResult& result = run_forward(memory_->inputs, false);
  return gather(outputs_of(op_), result.num_outputs,
                [&](size_t index) { return output(memory_->inputs, result, index); });
}

void Call::recompute_results() {
  CallMemory& memory = *memory_;
  const rules::Places places(inputs_of(op_), memory.inputs.size());
  std::vector<Operand*> written;
  for (int at = 0; at < memory.inputs.size(); ++at) {
    const DlopParam& param = *op_.inputs[places.index(at)];
    Operand* input = memory.inputs.operands[at];
    if (input != nullptr && has(param, DLOP_PARAM_MUT)) {
      add(memory.copies, imported("dlop._core.arrays", "private_copy")(input->values().array), param.name,
          Access::kWrite);
    } else {
      memory.copies.add(input);
    }
    if (has(param, DLOP_PARAM_MUT)) written.push_back(memory.copies.operands.back());
  }
  const DlopResult& result = run_forward(memory.copies, true);
  nb::list arrays;
  for (int i = 0; i < result.num_outputs; ++i) arrays.append(output(memory.copies, result, i));
  memory.made.clear();
  for (size_t i = 0; i < arrays.size(); ++i) {
    add(memory.outputs, arrays[i], param_at(outputs_of(op_), i, arrays.size()).name, Access::kRead);
  }
  for (Operand* operand : written) memory.outputs.add(operand);
}

nb::object Call::results() {
  bind();
  recompute_results();
  nb::list arrays;
  for (const Operand* operand : memory_->outputs.operands)
    arrays.append(operand != nullptr ? operand->array : nb::none());
  return arrays;
}

nb::object Call::backward() {
  const std::vector<const DlopTensor*>& inputs = memory_->inputs.tensors;
  const DlopOp* form = rules::form_for(op_, inputs.size(), [&](size_t at) {
    return inputs[at] != nullptr ? inputs[at]->format : rules::kAbsent;
  });
  const DlopOp& chosen = form != nullptr ? *form : op_;  // if there is none, the host will say so
  if (chosen.backward == nullptr) refuse("%s: the op has no backward", op_.name);
  if (chosen.draws > 0 && !key_) {
    refuse("%s: 'key' is required, and must be the one that the forward was given", op_.name);
  }
  bind();
  if (rules::Wiring(chosen, memory_->inputs.size(), num_outputs()).takes(DLOP_WIRE_OUTPUT))
    recompute_results();

  CallMemory& memory = *memory_;
  DlopArguments gradients = arguments(memory.output_grads, {});
  memory.made.prepare(gradients, *bound_, op_, inputs_of(op_), memory.inputs.size(), memory.operands);
  DlopError* error = run(arguments(memory.inputs, memory.outputs), &gradients, ~fingerprint_);
  if (error != nullptr) memory.made.raise(error);
  const DlopResult& result = *dlop_result(bound_->get());
  return gather(inputs_of(op_), memory.inputs.size(), [&](size_t index) {
    const bool given = index < static_cast<size_t>(result.num_outputs) && result.outputs[index] != nullptr;
    return given ? memory.made.take(index, *result.outputs[index], nullptr) : nb::none();
  });
}

}  // namespace dlop::python
