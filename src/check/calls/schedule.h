// Which calls an op is tried on.
#pragma once

#include "check/calls/generator.h"

namespace dlop::impl::check {

enum class Effort { Quick, Usual, Thorough };

struct ScheduledCall {
  CallStyle style;
  int sample = -1;       // which of the op's samples it follows
  int ladder = -1;       // of growing sizes that it is a rung of, which ends where the op gets slow
  bool brief = false;    // it is one of many alike, and only its use of memory and its values are probed
  bool extreme = false;  // it is tried with extreme values too
};

// Ordinary calls come first, then those at the edges, large ones, and brief ones last.
std::vector<ScheduledCall> schedule_calls(const Signature& signature, Effort effort);
// Small calls of each dtype, some of which broadcast, and then each dimension long.
std::vector<ScheduledCall> schedule_gradient_calls(const Signature& signature, Effort effort);
// A few, each of which is run in new processes.
std::vector<ScheduledCall> schedule_history_calls(const Signature& signature, Effort effort);

// What the schedules lack at that effort.
std::vector<std::string> left_out_at(Effort effort);

}  // namespace dlop::impl::check
