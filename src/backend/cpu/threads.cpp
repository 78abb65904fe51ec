#include "backend/cpu/threads.h"

#include <pthread.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "backend/cpu/modules.h"

namespace dlop::impl::cpu {
namespace {

enum class Origin { kUnknown, kExecuted, kForked };
constinit std::atomic<Origin> origin = Origin::kUnknown;

// The kernel knows of a fork that came before dlop was loaded.
bool kernel_says_forked() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  std::string stat;
  std::getline(std::ifstream("/proc/self/stat"), stat, '\0');
  // The flags are the seventh field after the command's name, which may hold anything.
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string skipped;
  for (int i = 0; i < 6; ++i) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

[[gnu::constructor]] void watch_forks() {
  pthread_atfork(nullptr, nullptr, [] { origin.store(Origin::kForked, std::memory_order_relaxed); });
}

// In a child, libgomp waits for ever on threads that only the parent has.
bool is_forked() {
  Origin known = origin.load(std::memory_order_relaxed);
  if (known == Origin::kUnknown) [[unlikely]] {
    known = kernel_says_forked() ? Origin::kForked : Origin::kExecuted;
    origin.store(known, std::memory_order_relaxed);
  }
  return known == Origin::kForked;
}

const OpenMpModule& openmp() { return open_once<OpenMpModule>("openmp"); }

}  // namespace

int thread_count(int limit) { return limit == 1 || is_forked() ? 1 : openmp().thread_count(limit); }

}  // namespace dlop::impl::cpu

namespace dlop::impl {

DlopStatus cpu_parallel_for(int threads, int64_t count, int64_t grain, DlopRangeBody body, void* context) {
  const int team = cpu::thread_count(threads);
  const auto ranges = static_cast<int>(std::min<int64_t>(team, count / std::max<int64_t>(grain, 1)));
  return ranges <= 1 ? body(context, 0, count) : cpu::openmp().run(team, ranges, count, body, context);
}

}  // namespace dlop::impl
