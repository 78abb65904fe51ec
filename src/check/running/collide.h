// Makes two threads meet at a write to the same place, so that a lost update shows however rare it would be.
#pragma once

#include <functional>
#include <span>
#include <vector>

namespace dlop::impl::check {

// Runs `scout`, and sees which bytes of `memory` it changes. Then it runs `first`, pauses it as it is about
// to write one of those, and runs `second` meanwhile on another thread. Where writes cannot be watched, the
// three run one after another.
void collide(const std::vector<std::span<char>>& memory, const std::function<void()>& scout,
             const std::function<void()>& first, const std::function<void()>& second);

}  // namespace dlop::impl::check
