// Counts this thread's calls of operator new, posix_memalign, aligned_alloc and memalign, and makes them
// fail.
#pragma once

#include <cstddef>
#include <functional>

size_t allocations_so_far();
// Those of them that `action` makes, but for oneDNN's own.
size_t allocations_outside_onednn(const std::function<void()>& action);
// How many more blocks are in use after `action` than before it.
ptrdiff_t blocks_left_by(const std::function<void()>& action);

// Allocations count from 0. oneDNN's own are left out, since its failures are not ours to mend.
struct Shortage {
  size_t first;  // the one that fails
  bool lasts;    // whether all later ones do
  size_t asked = 0;
};
// Null ends it.
void set_shortage(Shortage* planned);
// Counts an allocation, and says whether it is to succeed. It is for a test's own allocators too.
bool may_allocate();
