// A valid call with its values.
#pragma once

#include <functional>

#include "check/calls/checked_op.h"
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

  const Signature& signature() const { return checked->signature(); }
  // The same attributes and key with other tensors. Throws as CheckedOp::facts_of does.
  Case with(Tensors others) const;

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
