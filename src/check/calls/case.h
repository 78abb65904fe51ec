// A valid call with its values.
#pragma once

#include <functional>

#include "check/calls/checked_op.h"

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
};

// The form of `op`'s backward that takes its tensors, or null.
const Op* backward_form(const DlopOp& op);

// Every form of every op, in the order of definition.
std::vector<const Op*> forms_of(const DlopLibrary& library);

}  // namespace dlop::impl::check
