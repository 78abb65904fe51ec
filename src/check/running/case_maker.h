// Gives a call its values.
#pragma once

#include <deque>

#include "check/calls/case.h"
#include "check/calls/values.h"

namespace dlop::impl::check {

// The cases of one op. The signature of a backward or a tangent op seldom says how its inputs hang together,
// so its cases come from running its forward, unless it has samples. The calls that it takes are then the
// forward's.
class CaseMaker {
 public:
  CaseMaker(const Op& op, ValueStyle style);
  CaseMaker(const CaseMaker&) = delete;
  CaseMaker& operator=(const CaseMaker&) = delete;

  // The op that calls are generated for.
  const CheckedOp& source() const { return chain_.front(); }
  const CheckedOp& checked() const { return chain_.back(); }
  // Whether a sample gives values, so that made-up ones will not do.
  bool has_only_samples() const;

  // Nothing if a forward refuses the call, or no values suit it. `refusal` then says why.
  std::optional<Case> make(const Call& call, uint64_t seed, const std::optional<Extreme>& extreme = {});
  const std::string& refusal() const { return refusal_; }

 private:
  Case first_case(const Call& call, uint64_t seed, ValueStyle style) const;
  std::optional<Case> vary(const Call& call, Change change, uint64_t seed);

  std::deque<CheckedOp> chain_;  // each is the backward or the tangent op of the one before
  ValueStyle value_style_;
  std::string refusal_;
};

}  // namespace dlop::impl::check
