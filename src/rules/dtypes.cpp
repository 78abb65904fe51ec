#include "rules/dtypes.h"

#include <map>

#include "base/dtype.h"

namespace dlop::rules {
namespace {

using impl::Signature;
using impl::TensorSpec;

constexpr DLDataType kF32{kDLFloat, 32, 1};

bool is_castable(DLDataType dtype) { return impl::is_float(dtype) && dtype.bits <= 32; }

// Casts the inputs at `group`, which must have one dtype.
void cast_together(const Signature& signature, std::span<const int> group, DLDataType lower,
                   std::span<DLDataType> inputs) {
  const TensorSpec& first = spec_at(signature.inputs, group[0], inputs.size());
  const impl::TypeVariable* variable =
      first.type_variable < 0 ? nullptr : &signature.type_variables[first.type_variable];
  const std::span<const DLDataType> allowed = variable ? variable->allowed : std::span(&first.dtype, 1);
  const bool may_round = variable != nullptr && variable->autocast;
  if (variable != nullptr && variable->attr >= 0) return;

  DLDataType widest = inputs[group[0]];
  std::optional<DLDataType> written;
  for (const int at : group) {
    if (!is_castable(inputs[at])) return;
    if (inputs[at] != widest) widest = kF32;
    if (spec_at(signature.inputs, at, inputs.size()).has(DLOP_PARAM_MUT)) written = inputs[at];
  }
  for (const DLDataType choice : written ? std::vector{*written} : std::vector{lower, widest, kF32}) {
    const bool is_exact = choice == widest || choice == kF32;
    if ((!is_exact && !may_round) || std::ranges::count(allowed, choice) == 0) continue;
    for (const int at : group) {
      if (!spec_at(signature.inputs, at, inputs.size()).has(DLOP_PARAM_MUT)) inputs[at] = choice;
    }
    return;
  }
}

}  // namespace

void autocast(const Signature& signature, DLDataType lower, std::span<DLDataType> inputs) {
  std::map<int, std::vector<int>> groups;  // by type variable; an input with a fixed dtype is alone
  for (int at = 0; at < std::ssize(inputs); ++at) {
    const int variable = spec_at(signature.inputs, at, inputs.size()).type_variable;
    if (inputs[at].bits != 0) groups[variable >= 0 ? variable : -1 - at].push_back(at);
  }
  for (const auto& [key, group] : groups) cast_together(signature, group, lower, inputs);
}

DLDataType output_dtype(const Signature& signature, const TensorSpec& output, const DlopAttr* attrs,
                        std::span<const DLDataType> inputs) {
  if (output.type_variable < 0) return output.dtype;
  if (const int attr = signature.type_variables[output.type_variable].attr; attr >= 0)
    return attrs[attr].as.dtype;
  for (int at = 0; at < std::ssize(inputs); ++at) {
    if (inputs[at].bits != 0 &&
        spec_at(signature.inputs, at, inputs.size()).type_variable == output.type_variable)
      return inputs[at];
  }
  return {};
}

}  // namespace dlop::rules
