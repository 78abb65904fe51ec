// Runs a small call at the end of tensors that have billions of zeros before it.
#pragma once

#include "check/calls/case.h"

namespace dlop::impl::check {

// A dimension of a call that can have any length.
struct Stretch {
  std::vector<int> dims;  // of each output and then each input, as results count; -1 where it has none
  int64_t length = 0;     // that it has in the call
  int64_t width = 0;      // the most elements that one index of it has in any tensor
  bool is_outermost = true;
};

// The dimension that is `more` longer in `longer`, if nothing else differs and zeros are in the domain.
std::optional<Stretch> stretch_between(const Case& test, const Case& longer, int64_t more);

inline constexpr const char* kLoses = "loses";
inline constexpr const char* kSkips = "skips";

// Zeros that are only read take no memory, and what is written over them is soon given back. So the results
// before the end are lost, and a `parallel_for` skips the items that give them, but for `reach` times as many
// as it must do. It tells `kLoses` and `kSkips` when it first does either.
//
// Returns the results for the end, or nothing if the op has no such call. The worker gives up once the run
// has taken `seconds` of the processor's time, or a gigabyte of memory.
std::optional<Tensors> run_at_end(const Case& test, const Stretch& stretch, int64_t zeros, int64_t reach,
                                  double seconds);

}  // namespace dlop::impl::check
