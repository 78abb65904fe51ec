#include "check/calls/case.h"

namespace dlop::impl::check {
namespace {

const DlopParam& wired_param(const DlopOp& forward, DlopWire wire) {
  return *(wire.role == DLOP_WIRE_INPUT ? forward.inputs : forward.outputs)[wire.index];
}

}  // namespace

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
  for (const DlopOp* form = op.backward; form != nullptr; form = form->next_form) {
    bool fits = true;
    for (int i = 0; i < form->num_inputs; ++i) {
      fits &= form->inputs[i]->format == wired_param(op, op.backward_inputs[i]).format;
    }
    if (fits) return static_cast<const Op*>(form);
  }
  return nullptr;
}

std::vector<const Op*> forms_of(const DlopLibrary& library) {
  std::vector<const Op*> forms;
  for (const DlopOp* op : std::span(library.ops, library.num_ops)) {
    for (auto* form = static_cast<const Op*>(op); form != nullptr; form = form->next()) forms.push_back(form);
  }
  return forms;
}

}  // namespace dlop::impl::check
