#include "rules/wiring.h"

#include <dlop/plugin/only_for.h>
#include <fmt/format.h>

#include "base/error.h"
#include "base/sized.h"
#include "registry/op.h"

namespace dlop::rules {
namespace {

template <typename Param>
int index_named(const Param* const* params, int count, const char* name) {
  for (int i = 0; name != nullptr && i < count; ++i) {
    if (std::string_view(params[i]->name) == name) return i;
  }
  return -1;
}

// These two take a derivative that may be null, with its lists from DlopOp.
bool takes_wire(const DlopWire* wires, const DlopOp* derivative, DlopWire wanted) {
  return derivative != nullptr && std::any_of(wires, wires + derivative->num_inputs, [&](DlopWire wire) {
           return wire.role == wanted.role && wire.index == wanted.index;
         });
}

bool gives(const int32_t* targets, const DlopOp* derivative, int index) {
  return derivative != nullptr && std::count(targets, targets + derivative->num_outputs, index) > 0;
}

// A backward that takes a saved output needs its true tangent, which only its forward's tangent op can give.
std::string missing_saved_tangent(const DlopOp& backward, int input) {
  for (const DlopOp* first : std::span(backward.library->ops, backward.library->num_ops)) {
    for (const DlopOp* form = first; form != nullptr; form = form->next_form) {
      if (form->backward != &backward || form->tangent == nullptr) continue;
      const auto [role, index] = form->backward_inputs[input];
      if (role != DLOP_WIRE_OUTPUT || index >= form->num_outputs) continue;
      if (has(*form->outputs[index], DLOP_PARAM_SAVED) && !gives(form->tangent_outputs, form->tangent, index))
        return fmt::format("the tangent op of {} gives no tangent of '{}'", form->name,
                           form->outputs[index]->name);
    }
  }
  return {};
}

}  // namespace

std::vector<uint64_t> only_for(const DlopOp& op) {
  const auto& own = static_cast<const impl::Op&>(op);
  std::vector<uint64_t> outputs(op.num_inputs);
  if (own.generated && std::ranges::all_of(std::span(op.outputs, op.num_outputs), [](const DlopParam* each) {
        return has(*each, DLOP_PARAM_OPTIONAL);
      })) {
    return own.generated->body.only_for();
  }
  for (const auto* given : own.extensions_named<DlopOnlyFor>(DLOP_ONLY_FOR, DLOP_ONLY_FOR_VERSION)) {
    const DlopOnlyFor names = given != nullptr ? impl::read_sized(given) : DlopOnlyFor{};
    const int input = index_named(op.inputs, op.num_inputs, names.input);
    const int output = index_named(op.outputs, op.num_outputs, names.output);
    if (input < 0 || output < 0 || outputs[input] != 0 || !has(*op.outputs[output], DLOP_PARAM_OPTIONAL))
      impl::refuse("each of its {} extensions must name another input, and an optional output",
                   DLOP_ONLY_FOR);
    outputs[input] = uint64_t{1} << output;
  }
  return outputs;
}

void Wiring::assign(const DlopOp& form, int num_inputs, int num_outputs, Direction direction) {
  const bool is_backward = direction == Direction::Backward;
  form_ = &form;
  derivative_ = is_backward ? form.backward : form.tangent;
  direction_ = direction;
  inputs_ = Places(inputs_of(form), num_inputs);
  outputs_ = Places(outputs_of(form), num_outputs);
  sources_.clear();
  targets_.clear();
  attributes_.clear();
  written_.clear();
  optional_outputs_ = 0;
  for (int index = 0; index < form.num_inputs; ++index) {
    if (has(*form.inputs[index], DLOP_PARAM_MUT))
      std::ranges::copy(inputs_.of(index), std::back_inserter(written_));
  }
  if (derivative_ == nullptr) return;

  for (int param = 0; param < derivative_->num_inputs; ++param) {
    const auto [role, index] = (is_backward ? form.backward_inputs : form.tangent_inputs)[param];
    const bool optional = has(*derivative_->inputs[param], DLOP_PARAM_OPTIONAL);
    const bool of_input = role == DLOP_WIRE_INPUT || role == DLOP_WIRE_INPUT_TANGENT;
    for (const int position : of_input ? inputs_.of(index) : results_of(index))
      sources_.push_back({role, position, param, optional});
  }
  for (int param = 0; param < derivative_->num_outputs; ++param) {
    optional_outputs_ |= uint64_t{has(*derivative_->outputs[param], DLOP_PARAM_OPTIONAL)} << param;
    for (const int position :
         is_backward ? inputs_.of(form.backward_outputs[param]) : results_of(form.tangent_outputs[param]))
      targets_.push_back({position, param});
  }
  for (const DlopAttrParam* attr : std::span(derivative_->attrs, derivative_->num_attrs))
    attributes_.push_back(index_named(form.attrs, form.num_attrs, attr->name));
}

Positions Wiring::results_of(int index) const {
  if (index < form_->num_outputs) return outputs_.of(index);
  const Positions own = inputs_.of(index - form_->num_outputs);
  const auto before = std::ranges::lower_bound(written_, *own.begin()) - written_.begin();
  const int first = outputs_.size() + static_cast<int>(before);
  return Positions(first, first + static_cast<int>(own.size()));
}

int Wiring::index_of(int result) const {
  if (result < outputs_.size()) return outputs_.index(result);
  return form_->num_outputs + inputs_.index(written_.at(result - outputs_.size()));
}

std::string Wiring::obstacle(int position) const {
  const bool is_backward = direction_ == Direction::Backward;
  if (derivative_ == nullptr) return is_backward ? "it has no backward" : "it has no tangent op";
  const int index = inputs_.index(position);
  const char* name = form_->inputs[index]->name;
  if (is_backward)
    return gives(form_->backward_outputs, derivative_, index)
               ? ""
               : fmt::format("its backward gives '{}' no gradient", name);
  return takes_wire(form_->tangent_inputs, derivative_, {DLOP_WIRE_INPUT_TANGENT, index})
             ? missing_saved_tangent(*form_, index)
             : fmt::format("its tangent op takes no tangent of '{}'", name);
}

Wiring::Fate Wiring::fate(int result) const {
  // With no derivative, it must go on, so that the inputs' obstacle is met.
  if (derivative_ == nullptr) return Fate::Taken;
  const int index = index_of(result);
  const bool has_gradient =
      takes_wire(form_->backward_inputs, form_->backward, {DLOP_WIRE_OUTPUT_GRAD, index});
  const bool has_tangent = gives(form_->tangent_outputs, form_->tangent, index);
  if (direction_ == Direction::Backward ? has_gradient : has_tangent) return Fate::Taken;
  // Only a second derivative reaches a saved output.
  const bool varies = has_gradient || has_tangent || index >= form_->num_outputs ||
                      has(*form_->outputs[index], DLOP_PARAM_SAVED);
  return varies ? Fate::Refused : Fate::Dropped;
}

std::vector<bool> Wiring::reads(uint64_t unwanted) const {
  std::vector<bool> read;
  if (sources_.empty()) return read;
  const std::vector<uint64_t> reasons = only_for(*derivative_);
  for (const Source& source : sources_) {
    const uint64_t reason =
        source.role == DLOP_WIRE_INPUT || source.role == DLOP_WIRE_OUTPUT ? reasons[source.param] : 0;
    read.push_back(reason == 0 || (reason & ~unwanted) != 0);
  }
  return read;
}

}  // namespace dlop::rules
