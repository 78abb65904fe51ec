#include "check/calls/case.h"

#include "rules/wiring.h"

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

const Op* backward_form(const DlopOp& op) {
  if (op.backward == nullptr) return nullptr;
  const rules::Wiring wiring(op, op.num_inputs, op.num_outputs);  // with one tensor to a list
  return static_cast<const Op*>(rules::form_for(*op.backward, wiring.sources().size(), [&](size_t at) {
    const rules::Wiring::Source& source = wiring.sources()[at];
    if (source.role == DLOP_WIRE_INPUT) return op.inputs[source.position]->format;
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
