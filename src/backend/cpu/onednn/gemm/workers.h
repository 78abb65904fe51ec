#pragma once

#include <atomic>

#include "backend/backend.h"

namespace dlop::impl::cpu {

inline constexpr int64_t kThreadMemoryBytes = 1 << 20;

// This thread's own block of kThreadMemoryBytes, or null if there is no memory for it. It lasts as long as
// the thread, so it stays in that core's cache from one call to the next, which workspace would not.
char* thread_memory() noexcept;

// Shares tasks evenly among at most `workers` threads, which call `run(task, thread_memory())`.
template <typename Run>
void share_tasks(Launch& launch, int64_t tasks, int64_t workers, const Run& run) {
  workers = std::min(workers, tasks);
  std::atomic<bool> starved = false;
  launch.parallel_for(workers, 1, [&](int64_t begin, int64_t end) {
    char* memory = thread_memory();
    if (memory == nullptr) return starved.store(true);
    for (int64_t task = tasks * begin / workers; task < tasks * end / workers; ++task) run(task, memory);
  });
  if (starved) fail(DLOP_OUT_OF_MEMORY, "out of memory: {} bytes were needed on cpu", kThreadMemoryBytes);
}

}  // namespace dlop::impl::cpu
