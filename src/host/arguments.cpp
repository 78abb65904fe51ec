#include "host/arguments.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "base/layout.h"
#include "registry/inference.h"

namespace dlop::impl {

void check_arguments(const DlopArguments& arguments) {
  if (arguments.struct_size < sizeof arguments) {
    refuse("the arguments' struct_size must be sizeof(DlopArguments); got {}", arguments.struct_size);
  }
  if (arguments.num_inputs < 0 || (arguments.num_inputs > 0 && arguments.inputs == nullptr)) {
    refuse("its list of {} inputs is null or negative", arguments.num_inputs);
  }
  if (arguments.num_outputs < 0 || (arguments.num_outputs > 0 && arguments.outputs == nullptr)) {
    refuse("its list of {} outputs is null or negative", arguments.num_outputs);
  }
}

void check_tensor(const DlopTensor& tensor, std::string_view name) {
  if (tensor.struct_size < sizeof tensor) {
    refuse("the struct_size of '{}' must be sizeof(DlopTensor); got {}", name, tensor.struct_size);
  }
  if (format_name(tensor.format) == nullptr) refuse("'{}' has the unknown format {}", name, tensor.format);
  check_layout(tensor.dl, name);
}

void read_input_shapes(const Op& op, const DlopArguments& arguments, std::vector<DlopShape>& shapes) {
  check_arguments(arguments);
  shapes.assign(input_count(op, arguments.num_inputs), {nullptr, -1});
  for (int i = 0; i < arguments.num_inputs; ++i) {
    const DlopTensor* input = arguments.inputs[i];
    if (input == nullptr) continue;
    check_tensor(*input, spec_at(op.parsed->inputs, i, shapes.size()).name);
    shapes[i] = {input->dl.shape, input->dl.ndim, input->dl.dtype};
  }
}

const Op& form_for(const Op& op, const DlopArguments& arguments) {
  const auto format_at = [&](size_t at) {
    return arguments.inputs[at] != nullptr ? arguments.inputs[at]->format : rules::kAbsent;
  };
  if (const DlopOp* form = rules::form_for(op, arguments.num_inputs, format_at))
    return static_cast<const Op&>(*form);
  if (op.next_form == nullptr) {
    const int i = rules::first_misfit(op, arguments.num_inputs, format_at);
    refuse("'{}' must be {}; got {} {}", name_at(op.parsed->inputs, i, input_count(op, arguments.num_inputs)),
           format_name(spec_at(op.parsed->inputs, i, input_count(op, arguments.num_inputs)).format),
           format_name(arguments.inputs[i]->format), describe(arguments.inputs[i]->dl));
  }
  std::vector<std::string> given;
  for (int i = 0; i < arguments.num_inputs; ++i) {
    if (arguments.inputs[i] == nullptr) continue;
    given.push_back(fmt::format("{} '{}'", format_name(arguments.inputs[i]->format),
                                name_at(op.parsed->inputs, i, input_count(op, arguments.num_inputs))));
  }
  std::vector<const char*> forms;
  for (const Op* form = &op; form != nullptr; form = form->next()) forms.push_back(form->signature);
  refuse("no form takes {}; the forms are:\n  {}", fmt::join(given, ", "), fmt::join(forms, "\n  "));
}

}  // namespace dlop::impl
