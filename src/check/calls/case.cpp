#include "check/calls/case.h"

namespace dlop::impl::check {

Case Case::with(Tensors others) const {
  Case made{{}, checked, {{}, call.attrs}, std::move(others), seed, key};
  for (const auto& input : made.inputs) {
    auto& shape = made.call.inputs.emplace_back();
    if (input) shape = {input->dtype, input->shape};
  }
  static_cast<CallFacts&>(made) = checked->facts_of(made.call);
  return made;
}

int64_t Case::elements() const {
  int64_t count = 0;
  for (const auto& input : inputs) count += input ? input->size() : 0;
  for (const auto& output : outputs) count += output ? std::abs(product(output->dims)) : 0;
  return count;
}

rules::Wiring Case::wiring(rules::Direction direction) const {
  return {checked->op, static_cast<int>(inputs.size()), static_cast<int>(outputs.size()), direction};
}

Tensors Case::as_wired(Tensors results) const {
  Tensors wired;
  for (size_t i = 0; i < results.size(); ++i) {
    if (i < outputs.size() ||
        spec_at(signature().inputs, i - outputs.size(), inputs.size()).has(DLOP_PARAM_MUT))
      wired.push_back(std::move(results[i]));
  }
  return wired;
}

Case Case::derived(const CheckedOp& derivative, const rules::Wiring& wiring, Tensors tensors) const {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i]) tensors[i]->name = name_at(derivative.signature().inputs, i, tensors.size());
  }
  Case made{{}, &derivative, {}, {}, seed, key};
  for (const int attr : wiring.attributes()) made.call.attrs.push_back(call.attrs[attr]);
  return made.with(std::move(tensors));
}

const Op* derivative_form(const DlopOp& op, rules::Direction direction) {
  const DlopOp* derivative = direction == rules::Direction::Backward ? op.backward : op.tangent;
  if (derivative == nullptr) return nullptr;
  const rules::Wiring wiring(op, op.num_inputs, op.num_outputs, direction);  // with one tensor to a list
  return static_cast<const Op*>(rules::form_for(*derivative, wiring.sources().size(), [&](size_t at) {
    const rules::Wiring::Source& source = wiring.sources()[at];
    if (source.role == DLOP_WIRE_INPUT || source.role == DLOP_WIRE_INPUT_TANGENT)
      return op.inputs[source.position]->format;
    return source.position < op.num_outputs ? op.outputs[source.position]->format
                                            : DlopFormat{DLOP_FORMAT_DENSE};
  }));
}

std::vector<const Op*> forms_of(const DlopLibrary& library) {
  std::vector<const Op*> forms;
  for (const DlopOp* op : std::span(library.ops, library.num_ops)) {
    for (auto* form = static_cast<const Op*>(op); form != nullptr; form = form->next()) forms.push_back(form);
  }
  return forms;
}

}  // namespace dlop::impl::check
