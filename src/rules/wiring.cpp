#include "rules/wiring.h"

#include <dlop/plugin/only_for.h>
#include <fmt/format.h>

#include "base/error.h"
#include "base/sized.h"

namespace dlop::rules {
namespace {

template <typename Param>
int index_named(const Param* const* params, int count, const char* name) {
  for (int i = 0; name != nullptr && i < count; ++i) {
    if (std::string_view(params[i]->name) == name) return i;
  }
  return -1;
}

}  // namespace

std::vector<int> only_for(const DlopOp& op) {
  std::vector<int> outputs(op.num_inputs, -1);
  for (const DlopExtension& extension : std::span(op.extensions, op.num_extensions)) {
    if (std::string_view(extension.name) != DLOP_ONLY_FOR || extension.version != DLOP_ONLY_FOR_VERSION)
      continue;
    const auto* given = static_cast<const DlopOnlyFor*>(extension.data);
    const DlopOnlyFor names = given != nullptr ? impl::read_sized(given) : DlopOnlyFor{};
    const int input = index_named(op.inputs, op.num_inputs, names.input);
    const int output = index_named(op.outputs, op.num_outputs, names.output);
    if (input < 0 || output < 0 || outputs[input] >= 0 || !has(*op.outputs[output], DLOP_PARAM_OPTIONAL))
      impl::refuse("each of its {} extensions must name another input, and an optional output",
                   DLOP_ONLY_FOR);
    outputs[input] = output;
  }
  return outputs;
}

void Wiring::assign(const DlopOp& form, int num_inputs) {
  form_ = &form;
  sources_.clear();
  targets_.clear();
  attributes_.clear();
  optional_outputs_ = 0;
  if (form.backward == nullptr) return;

  const DlopOp& backward = *form.backward;
  const int num_outputs = output_count(form, num_inputs);
  for (int param = 0; param < backward.num_inputs; ++param) {
    const auto [role, index] = form.backward_inputs[param];
    const bool optional = has(*backward.inputs[param], DLOP_PARAM_OPTIONAL);
    for (const int position : role == DLOP_WIRE_INPUT ? positions(inputs_of(form), index, num_inputs)
                                                      : positions(outputs_of(form), index, num_outputs)) {
      sources_.push_back({role, position, param, optional});
    }
  }
  for (int param = 0; param < backward.num_outputs; ++param) {
    optional_outputs_ |= uint64_t{has(*backward.outputs[param], DLOP_PARAM_OPTIONAL)} << param;
    for (const int input : positions(inputs_of(form), form.backward_outputs[param], num_inputs))
      targets_.push_back({input, param});
  }
  for (const DlopAttrParam* attr : std::span(backward.attrs, backward.num_attrs))
    attributes_.push_back(index_named(form.attrs, form.num_attrs, attr->name));
}

std::string Wiring::obstacle(int position) const {
  if (form_->backward == nullptr) return "it has no backward";
  const int index = param_index(form_->num_inputs, position);
  if (std::ranges::count(std::span(form_->backward_outputs, form_->backward->num_outputs), index) > 0)
    return {};
  return fmt::format("its backward gives '{}' no gradient", form_->inputs[index]->name);
}

Wiring::Fate Wiring::fate(int output) const {
  // With no backward, the gradient must go on, so that the inputs' obstacle is met.
  if (form_->backward == nullptr) return Fate::Taken;
  const int index = param_index(form_->num_outputs, output);
  for (const DlopWire wire : std::span(form_->backward_inputs, form_->backward->num_inputs)) {
    if (wire.role == DLOP_WIRE_OUTPUT_GRAD && wire.index == index) return Fate::Taken;
  }
  return has(*form_->outputs[index], DLOP_PARAM_SAVED) ? Fate::Refused : Fate::Dropped;
}

std::vector<bool> Wiring::reads(uint64_t unwanted) const {
  std::vector<bool> read;
  if (sources_.empty()) return read;
  const std::vector<int> reasons = only_for(*form_->backward);
  for (const Source& source : sources_) {
    const int reason = reasons[source.param];
    read.push_back(source.role == DLOP_WIRE_OUTPUT_GRAD || reason < 0 || (unwanted >> reason & 1) == 0);
  }
  return read;
}

}  // namespace dlop::rules
