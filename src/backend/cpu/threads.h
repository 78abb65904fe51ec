#pragma once

namespace dlop::impl::cpu {

// How many threads this thread may use now: one in a forked child and within a parallel region, and never
// more than OpenMP can grant. `limit` is as Settings::threads.
int thread_count(int limit);

}  // namespace dlop::impl::cpu
