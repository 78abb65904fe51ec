// Stands in for the header of this name. Threads run last to first, so a kernel that counts on an order
// fails.
#pragma once

#include <algorithm>

#include "backend/backend.h"
#include "machine.h"

#define DLOP_DEVICE inline
#define DLOP_UNROLL

namespace dlop::impl::cuda {

template <typename Body>
void for_each(Launch& launch, int64_t count, const Body& body) {
  if (count < 1) simulated::machine().report("a kernel was started with no threads");
  simulated::machine().queue(launch.stream(), [count, body] {
    for (int64_t i = count - 1; i >= 0; --i) body(i);
  });
}

inline void atomic_max(unsigned long long* at, unsigned long long value) { *at = std::max(*at, value); }

}  // namespace dlop::impl::cuda
