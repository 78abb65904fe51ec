// How a call's tensors lie among an op's params. A call lists them in the signature's order, with the tensors
// of a variadic param spread out and a place kept for an absent one.
//
// It needs only host.h, so the registry and the native bridges include it too.
#pragma once

#include <dlop/host.h>

#include <algorithm>
#include <ranges>
#include <span>

namespace dlop::rules {

inline constexpr int kMaxListLength = 4096;

using Params = std::span<const DlopParam* const>;
using Positions = std::ranges::iota_view<int, int>;

inline Params inputs_of(const DlopOp& op) { return {op.inputs, op.inputs + op.num_inputs}; }
inline Params outputs_of(const DlopOp& op) { return {op.outputs, op.outputs + op.num_outputs}; }
inline bool has(const DlopParam& param, uint32_t flags) { return (param.flags & flags) != 0; }
inline bool any_has(Params params, uint32_t flags) {
  return std::ranges::any_of(params, [&](const DlopParam* param) { return has(*param, flags); });
}

// Only the last of the inputs, or of the outputs, may be a list. The next three functions are all that knows.

// The index of the param that the tensor at `position` belongs to.
inline int param_index(size_t num_params, size_t position) {
  return static_cast<int>(std::min(position, num_params - 1));
}

// Where the tensors of param `index` lie among `count`.
inline Positions positions(int index, bool is_list, size_t count) {
  return Positions(index, is_list ? std::max(index, static_cast<int>(count)) : index + 1);
}

// How many tensors each list has in a call with `num_inputs` inputs.
inline int list_length(const DlopOp& op, size_t num_inputs) {
  return static_cast<int>(num_inputs) - (op.num_inputs - 1);
}

// The index of the tensor at `position` within its list, or 0.
inline int item_index(size_t num_params, size_t position) {
  return static_cast<int>(position) - param_index(num_params, position);
}

inline const DlopParam& param_at(Params params, size_t position) {
  return *params[param_index(params.size(), position)];
}

inline Positions positions(Params params, int index, size_t count) {
  return positions(index, has(*params[index], DLOP_PARAM_VARIADIC), count);
}

// How many tensors `params` come to, if each list has `length`.
inline int count_with(Params params, int length) {
  int count = 0;
  for (const DlopParam* param : params) count += has(*param, DLOP_PARAM_VARIADIC) ? length : 1;
  return count;
}

inline int output_count(const DlopOp& op, size_t num_inputs) {
  return count_with(outputs_of(op), list_length(op, num_inputs));
}

inline constexpr DlopFormat kAbsent = -1;

// The position of the first input that `form` does not take in its format, or -1. `format_at(position)` gives
// kAbsent for an input that is left out.
template <typename FormatAt>
int first_misfit(const DlopOp& form, size_t num_inputs, FormatAt format_at) {
  for (size_t at = 0; at < num_inputs; ++at) {
    const DlopFormat format = format_at(at);
    if (format != kAbsent && format != param_at(inputs_of(form), at).format) return static_cast<int>(at);
  }
  return -1;
}

// The form of `op` that takes the inputs' formats, or null.
template <typename FormatAt>
const DlopOp* form_for(const DlopOp& op, size_t num_inputs, FormatAt format_at) {
  const DlopOp* form = &op;
  while (form != nullptr && first_misfit(*form, num_inputs, format_at) >= 0) form = form->next_form;
  return form;
}

}  // namespace dlop::rules
