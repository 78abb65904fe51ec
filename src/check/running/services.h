// The context that checked calls run in: it gives kernels guarded workspace, and a chosen number of threads.
#pragma once

#include <dlop/host.hpp>

#include "check/running/guarded_tensors.h"

namespace dlop::impl::check {

const host::Context& checking_context();

// What the services do for the run in progress, which lasts as long as this.
struct ServiceScope {
  ServiceScope(GuardedTensors& run_tensors, uint8_t fill, int thread_count, bool last_first, int pause = 0);
  ServiceScope(const ServiceScope&) = delete;
  ServiceScope& operator=(const ServiceScope&) = delete;
  ~ServiceScope();

  GuardedTensors& tensors;
  uint8_t workspace_fill;
  int threads;
  bool reversed;    // the ranges run one after another, last to first
  int pause_after;  // if not 0, the first of two ranges waits for the other after this many instructions
};

// Whether the last run gave `parallel_for` work for more than one thread.
bool was_split();

// Gives the library's kernels the services in full. Call it before any of them runs.
void instrument(const DlopLibrary& library);

}  // namespace dlop::impl::check
