#include <omp.h>

#include <algorithm>

#include "backend/cpu/modules.h"

namespace dlop::impl::cpu {
namespace {

int thread_count(int limit) {
  if (omp_in_parallel() != 0 || omp_get_max_active_levels() == 0) return 1;
  // libgomp ends the process if it cannot start a thread.
  constexpr int kAlwaysAllowed = 64;
  if (limit > kAlwaysAllowed) limit = std::min(limit, std::max(kAlwaysAllowed, omp_get_num_procs()));
  return std::min(limit == 0 ? omp_get_max_threads() : limit, omp_get_thread_limit());
}

DlopStatus run(int threads, int ranges, int64_t count, DlopRangeBody body, void* context) {
  std::atomic<DlopStatus> result = DLOP_OK;
  const auto start = [&](int64_t range) { return count / ranges * range + std::min(range, count % ranges); };
  // The whole team starts even for fewer ranges, since libgomp ends the threads that a team leaves out.
#pragma omp parallel num_threads(threads)
  for (int range = omp_get_thread_num(); range < ranges; range += omp_get_num_threads()) {
    if (const DlopStatus status = body(context, start(range), start(range + 1)); status != DLOP_OK) {
      result.store(status, std::memory_order_relaxed);
    }
  }
  return result.load(std::memory_order_relaxed);
}

constexpr OpenMpModule kModule{thread_count, run};

}  // namespace
}  // namespace dlop::impl::cpu

const void* dlop_cpu_module_entry() { return &dlop::impl::cpu::kModule; }
