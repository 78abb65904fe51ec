#include "registry/elementwise.h"

#include "base/dtype.h"
#include "base/error.h"
#include "expr/elementwise.h"
#include "registry/extensions.h"

namespace dlop::impl {
namespace {

void check_tensors(const Signature& signature, const std::vector<TensorSpec>& specs, uint32_t allowed_flags) {
  const int variable = signature.inputs[0].type_variable;
  for (const TensorSpec& spec : specs) {
    const bool plain = spec.format == DLOP_FORMAT_DENSE && spec.dims.size() == 1 &&
                       (spec.flags & ~allowed_flags) == DLOP_PARAM_BATCHED;
    if (!plain || variable < 0 || spec.type_variable != variable ||
        !std::ranges::all_of(signature.type_variables[variable].allowed, is_float)) {
      refuse("it is elementwise, so '{}' must be T[...], for one T of f16, bf16, f32 or f64; got {}",
             spec.name, spec.type_text);
    }
  }
}

}  // namespace

void check_numbers(const Signature& signature) {
  for (const AttrSpec& attr : signature.attrs) {
    if (attr.has(DLOP_ATTR_PARAM_OPTIONAL)) refuse("it is generated, so '{}' cannot be optional", attr.name);
    if (attr.type != DLOP_ATTR_FLOAT && attr.type != DLOP_ATTR_INT && attr.type != DLOP_ATTR_BOOL) {
      refuse("it is generated, so '{}' must be a float, an int or a bool; got {}", attr.name,
             attr_type_name(attr.type));
    }
  }
}

double number_of(const DlopAttr& attr) {
  if (attr.type == DLOP_ATTR_FLOAT) return attr.as.f;
  if (attr.type == DLOP_ATTR_INT || attr.type == DLOP_ATTR_BOOL) return static_cast<double>(attr.as.i);
  refuse("elementwise: an attribute must be a float, an int or a bool");
}

std::optional<DlopElementwise> find_elementwise(const Signature& signature,
                                                std::span<const DlopExtension> extensions) {
  const auto found = find_extensions<DlopElementwise>(extensions, DLOP_ELEMENTWISE, DLOP_ELEMENTWISE_VERSION);
  if (found.empty()) return std::nullopt;
  const DlopElementwise function = expr::validated(found[0]);
  if (function.num_inputs != std::ssize(signature.inputs) ||
      function.num_attrs != std::ssize(signature.attrs) ||
      function.num_outputs != std::ssize(signature.outputs)) {
    refuse("its elementwise function has {} inputs, {} attributes and {} outputs, unlike its signature",
           function.num_inputs, function.num_attrs, function.num_outputs);
  }
  check_tensors(signature, signature.inputs, 0);
  check_tensors(signature, signature.outputs, DLOP_PARAM_OPTIONAL | DLOP_PARAM_REUSES);
  check_numbers(signature);
  return function;
}

}  // namespace dlop::impl
