// Which calls an op is tried on.
#pragma once

#include "check/calls/generator.h"

namespace dlop::impl::check {

struct ScheduledCall {
  CallStyle style;
  int sample = -1;     // which of the op's samples it follows
  bool grows = false;  // it is a rung of a ladder of sizes, which ends where the op gets slow
  bool brief = false;  // it is one of many alike, and only its use of memory is probed
};

// Ordinary calls come first, then those at the edges, large ones, and brief ones last.
std::vector<ScheduledCall> schedule_calls(const Signature& signature);
// Small calls of each dtype, some of which broadcast.
std::vector<ScheduledCall> schedule_gradient_calls(const Signature& signature);

}  // namespace dlop::impl::check
