// A valid call with its values.
#pragma once

#include <functional>

#include "check/calls/checked_op.h"
#include "check/calls/extreme.h"
#include "rules/wiring.h"

namespace dlop::impl::check {

// What another case changes: its values; also its sizes; or also its attributes and dtypes.
enum class Change { Values, Sizes, All };

struct Case : CallFacts {
  const CheckedOp* checked = nullptr;
  Call call;
  Tensors inputs;
  uint64_t seed = 0;
  DlopRandomKey key{};
  bool made_up = false;  // any values in the ranges would do as well
  // Another case of the same op, if there can be one.
  std::function<std::optional<Case>(Change, uint64_t seed)> vary;
  // The op and the call that it was made from, which for a backward are its forward's.
  const CheckedOp* source = nullptr;
  Call source_call;
  // The case that another such call gives, with smooth values that are then made extreme. Nothing if the call
  // is not valid, or the domain has no such values. It is empty if a sample gave the values.
  std::function<std::optional<Case>(const Call&, uint64_t seed, const Extreme&)> remake;

  const Signature& signature() const { return checked->signature(); }
  // The same attributes and key with other tensors. Throws as CheckedOp::facts_of does.
  Case with(Tensors others) const;

  // The same call with extreme values, as `remake` gives it.
  std::optional<Case> at(const Extreme& extreme) const {
    return remake ? remake(source_call, seed, extreme) : std::nullopt;
  }
  // In its inputs and outputs.
  int64_t elements() const;
  // Whether an input is f16 or bf16.
  bool is_narrow() const {
    return std::ranges::any_of(inputs,
                               [](auto& x) { return x && is_float(x->dtype) && x->dtype.bits == 16; });
  }
  // Whether no input is empty.
  bool has_elements() const {
    return std::ranges::none_of(inputs, [](auto& input) { return input && product(input->shape) == 0; });
  }

  // Where the first tensor of a param lies.
  int input_at(int param) const { return *places_of(signature().inputs, inputs.size()).of(param).begin(); }
  int output_at(int param) const { return *places_of(signature().outputs, outputs.size()).of(param).begin(); }

  rules::Wiring wiring(rules::Direction direction) const;
  // What Runner::run gave, as a wiring counts results: with no entries for the inputs that are not mut.
  Tensors as_wired(Tensors results) const;
  // The call of its backward or its tangent op on `tensors`, which it names. Throws as `with` does.
  Case derived(const CheckedOp& derivative, const rules::Wiring& wiring, Tensors tensors) const;
};

// The form of `op`'s backward or tangent op that takes its tensors, or null.
const Op* derivative_form(const DlopOp& op, rules::Direction direction);

// Every form of every op, in the order of definition.
std::vector<const Op*> forms_of(const DlopLibrary& library);

}  // namespace dlop::impl::check
