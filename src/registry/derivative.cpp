#include "registry/derivative.h"

#include "base/error.h"

namespace dlop::impl {
namespace {

class Wirer {
 public:
  Wirer(const Signature& forward, const Signature& derivative, Mode mode)
      : forward_(forward),
        own_(derivative),
        is_backward_(mode == Mode::Backward),
        kind_(is_backward_ ? "backward" : "tangent op"),
        prefix_(is_backward_ ? "grad_" : "tangent_") {}

  Wires wire() const {
    Wires wires;
    for (const TensorSpec& input : own_.inputs) wires.inputs.push_back(source_of(input));
    for (const TensorSpec& output : own_.outputs) wires.outputs.push_back(target_of(output));
    for (const AttrSpec& attr : own_.attrs) {
      const int index = index_of(forward_.attrs, attr.name);
      if (index < 0 || forward_.attrs[index].type != attr.type ||
          (forward_.attrs[index].has(DLOP_ATTR_PARAM_OPTIONAL) && !attr.has(DLOP_ATTR_PARAM_OPTIONAL))) {
        refuse("{}: its {} '{}' takes '{}: {}', which is not one of its attributes", forward_.name, kind_,
               own_.name, attr.name, attr_type_name(attr.type));
      }
    }
    return wires;
  }

 private:
  // The index of the output with this name, or that which DlopWire gives new_<a mut input>; otherwise -1.
  int result_named(std::string_view name) const {
    constexpr std::string_view kNew = "new_";
    if (const int output = index_of(forward_.outputs, name); output >= 0) return output;
    const int input = name.starts_with(kNew) ? index_of(forward_.inputs, name.substr(kNew.size())) : -1;
    const bool written = input >= 0 && forward_.inputs[input].has(DLOP_PARAM_MUT);
    return written ? static_cast<int>(forward_.outputs.size()) + input : -1;
  }

  // The index of X among the inputs or the results, if `name` is grad_X or tangent_X; otherwise -1.
  int derivative_of(std::string_view name, bool of_input) const {
    if (!name.starts_with(prefix_)) return -1;
    name.remove_prefix(prefix_.size());
    return of_input ? index_of(forward_.inputs, name) : result_named(name);
  }

  const TensorSpec& counterpart(const TensorSpec& own, int index, bool is_input) const {
    const auto outputs = std::ssize(forward_.outputs);
    const TensorSpec& source = is_input           ? forward_.inputs[index]
                               : index >= outputs ? forward_.inputs[index - outputs]
                                                  : forward_.outputs[index];
    if (own.has(DLOP_PARAM_VARIADIC) != source.has(DLOP_PARAM_VARIADIC)) {
      refuse("{}: '{}' of its {} '{}' must be variadic exactly if '{}' is", forward_.name, own.name, kind_,
             own_.name, source.name);
    }
    return source;
  }

  DlopWire source_of(const TensorSpec& input) const {
    DlopWire wire{DLOP_WIRE_INPUT, index_of(forward_.inputs, input.name)};
    if (wire.index < 0) wire = {DLOP_WIRE_OUTPUT, result_named(input.name)};
    if (wire.index < 0) {
      wire = {is_backward_ ? DLOP_WIRE_OUTPUT_GRAD : DLOP_WIRE_INPUT_TANGENT,
              derivative_of(input.name, !is_backward_)};
    }
    if (wire.index < 0) {
      refuse("{}: its {} '{}' takes '{}', which is not an input, an output or {}", forward_.name, kind_,
             own_.name, input.name, is_backward_ ? "grad_<output>" : "tangent_<input>");
    }
    if (input.has(DLOP_PARAM_MUT))
      refuse("{}: its {} '{}' must not write '{}'", forward_.name, kind_, own_.name, input.name);
    const TensorSpec& source =
        counterpart(input, wire.index, wire.role == DLOP_WIRE_INPUT || wire.role == DLOP_WIRE_INPUT_TANGENT);
    if (source.wanted_for != 0 && wire.role == DLOP_WIRE_OUTPUT &&
        !(is_backward_ && input.has(DLOP_PARAM_OPTIONAL))) {
      refuse("{}: '{}' is made only for some gradients, so only a backward may take it, as an optional input",
             forward_.name, source.name);
    }
    return wire;
  }

  int32_t target_of(const TensorSpec& output) const {
    const int index = derivative_of(output.name, is_backward_);
    if (index < 0) {
      refuse("{}: its {} '{}' returns '{}', which is not {}", forward_.name, kind_, own_.name, output.name,
             is_backward_ ? "grad_<input>" : "tangent_<output>");
    }
    counterpart(output, index, is_backward_);
    return index;
  }

  const Signature& forward_;
  const Signature& own_;
  const bool is_backward_;
  const std::string_view kind_;
  const std::string_view prefix_;
};

}  // namespace

Wires wire_by_name(const Signature& forward, const Signature& derivative, Mode mode) {
  return Wirer(forward, derivative, mode).wire();
}

}  // namespace dlop::impl
