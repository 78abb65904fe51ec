// Makes two threads meet at a chosen instruction, so that a race shows on any machine, and shows again.
#pragma once

#include <functional>

namespace dlop::impl::check {

// Pauses `first` after `steps` instructions, and runs `second` meanwhile on another thread. Where
// instructions cannot be counted, one runs after the other.
void interleave(int steps, const std::function<void()>& first, const std::function<void()>& second);

}  // namespace dlop::impl::check
