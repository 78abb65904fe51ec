// How a call's tensors lie among an op's params. A call lists them in the signature's order, with the tensors
// of each list spread out and a place kept for an absent one. All lists among the inputs have one length, and
// so have all among the outputs, so the number of tensors tells where each lies.
//
// It needs only host.h, so the registry and the native bridges include it too.
#pragma once

#include <dlop/host.h>

#include <algorithm>
#include <bit>
#include <ranges>
#include <span>

namespace dlop::rules {

inline constexpr int kMaxListLength = 1 << 20;

using Params = std::span<const DlopParam* const>;
using Positions = std::ranges::iota_view<int, int>;

inline Params inputs_of(const DlopOp& op) { return {op.inputs, op.inputs + op.num_inputs}; }
inline Params outputs_of(const DlopOp& op) { return {op.outputs, op.outputs + op.num_outputs}; }
inline bool has(const DlopParam& param, uint32_t flags) { return (param.flags & flags) != 0; }
inline bool any_has(Params params, uint32_t flags) {
  return std::ranges::any_of(params, [&](const DlopParam* param) { return has(*param, flags); });
}

// The places of a call's inputs, or of its outputs.
class Places {
 public:
  Places() = default;
  // Bit i of `lists` is set if param i is one.
  Places(uint64_t lists, size_t num_params, size_t count)
      : lists_(lists), params_(static_cast<int>(num_params)) {
    if (lists != 0) length_ = std::max(0, static_cast<int>(count) - singles()) / num_lists();
  }
  Places(Params params, size_t count) : Places(lists_among(params), params.size(), count) {}

  // The same params, with lists of another length.
  Places with_length(int length) const {
    return {lists_, static_cast<size_t>(params_), static_cast<size_t>(singles() + num_lists() * length)};
  }

  int num_lists() const { return std::popcount(lists_); }
  int length() const { return length_; }  // of each list
  int size() const { return start(params_); }

  // Where the tensors of a param lie.
  Positions of(int index) const { return Positions(start(index), start(index + 1)); }
  // The param that a tensor belongs to, and its index within that param's list, or 0.
  int index(size_t position) const {
    int found = lists_ == 0 ? static_cast<int>(position) : 0;
    while (found + 1 < params_ && start(found + 1) <= static_cast<int>(position)) ++found;
    return std::min(found, params_ - 1);
  }
  int item(size_t position) const { return static_cast<int>(position) - start(index(position)); }

 private:
  static uint64_t lists_among(Params params) {
    uint64_t lists = 0;
    for (size_t i = 0; i < params.size(); ++i) lists |= uint64_t{has(*params[i], DLOP_PARAM_VARIADIC)} << i;
    return lists;
  }
  int singles() const { return params_ - num_lists(); }
  int start(int index) const {
    if (lists_ == 0) return index;
    return index + std::popcount(index < 64 ? lists_ & ((uint64_t{1} << index) - 1) : lists_) * (length_ - 1);
  }

  uint64_t lists_ = 0;
  int params_ = 0;
  int length_ = 0;
};

inline const DlopParam& param_at(Params params, size_t position, size_t count) {
  return *params[Places(params, count).index(position)];
}

// How many outputs a call has, unless an attribute counts them: see DLOP_PARAM_COUNTED.
inline int output_count(const DlopOp& op, size_t num_inputs) {
  return Places(outputs_of(op), 0).with_length(Places(inputs_of(op), num_inputs).length()).size();
}

// The optional saved outputs that no gradient needs, for DlopArguments::unwanted. Bit i of `wanted` is set if
// the gradient of the signature's input i will be.
inline uint64_t needless_outputs(const DlopOp& op, uint64_t wanted) {
  uint64_t mask = 0;
  for (int i = 0; i < op.num_outputs; ++i) {
    const DlopParam& output = *op.outputs[i];
    const bool needed = (output.wanted_for != 0 ? wanted & output.wanted_for : wanted) != 0;
    mask |= uint64_t{has(output, DLOP_PARAM_SAVED) && has(output, DLOP_PARAM_OPTIONAL) && !needed} << i;
  }
  return mask;
}

inline constexpr DlopFormat kAbsent = -1;

// The position of the first input that `form` does not take in its format, or -1. `format_at(position)` gives
// kAbsent for an input that is left out.
template <typename FormatAt>
int first_misfit(const DlopOp& form, size_t num_inputs, FormatAt format_at) {
  const Places places(inputs_of(form), num_inputs);
  for (size_t at = 0; at < num_inputs; ++at) {
    const DlopFormat format = format_at(at);
    if (format != kAbsent && format != form.inputs[places.index(at)]->format) return static_cast<int>(at);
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
