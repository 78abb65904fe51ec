// The context that checked calls run in: it gives kernels guarded workspace, and a chosen number of threads.
#pragma once

#include <dlop/host.hpp>
#include <functional>

#include "check/running/guarded_tensors.h"

namespace dlop::impl::check {

const host::Context& checking_context();

// How the ranges of a `parallel_for` take turns.
enum class Turns {
  Together,
  Reversed,   // one after another, last to first
  Paused,     // the first of two waits for the other after `pause_after` instructions
  Colliding,  // the first of three waits for the second as it writes what the third has written
};

// What the services do for the run in progress, which lasts as long as this.
struct ServiceScope {
  ServiceScope(GuardedTensors& run_tensors, uint8_t fill, int thread_count, Turns how = Turns::Together,
               int pause = 0);
  ServiceScope(const ServiceScope&) = delete;
  ServiceScope& operator=(const ServiceScope&) = delete;
  ~ServiceScope();

  GuardedTensors& tensors;
  uint8_t workspace_fill;
  int threads;
  Turns turns;
  int pause_after;
  // If it is set, a `parallel_for` does only its last items: as many as this gives for a count and a grain.
  std::function<int64_t(int64_t, int64_t)> last_items;
};

// Whether the last run gave `parallel_for` work for more than one thread.
bool was_split();

// Gives the library's kernels the services in full. Call it before any of them runs.
void instrument(const DlopLibrary& library);

}  // namespace dlop::impl::check
