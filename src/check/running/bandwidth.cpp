#include "check/running/bandwidth.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

namespace dlop::impl::check {
namespace {

constexpr size_t kLeastBytes = size_t{256} << 20;
constexpr size_t kMostBytes = size_t{512} << 20;

// The shortest of a few. The first run of all also faults the memory in.
template <typename Body>
double best_seconds(Body body) {
  std::chrono::duration<double> best{1e9};
  for (int repeat = 0; repeat < 3; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    body();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

int all_threads() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

double on_cpu(int threads) {
  const size_t cache = std::max(sysconf(_SC_LEVEL3_CACHE_SIZE), 0L);
  const size_t share = std::clamp(2 * cache, kLeastBytes, kMostBytes) / sizeof(uint64_t) / threads / 2 * 2;
  const size_t bytes = share * threads * sizeof(uint64_t);
  const auto words = std::make_unique_for_overwrite<uint64_t[]>(share * threads);
  char* const first = reinterpret_cast<char*>(words.get());
  madvise(first - reinterpret_cast<uintptr_t>(first) % getpagesize(), bytes, MADV_HUGEPAGE);
  const auto on_each_share = [&](auto work) {
    return best_seconds([&] {
      std::vector<std::jthread> running;
      running.reserve(threads);
      for (int i = 0; i < threads; ++i) running.emplace_back(work, words.get() + i * share);
    });
  };
  const double fill = on_each_share([&](uint64_t* own) { std::memset(own, 1, share * sizeof *own); });
  const double copy =
      on_each_share([&](uint64_t* own) { std::memcpy(own, own + share / 2, share / 2 * sizeof *own); });
  const double update = on_each_share([&](uint64_t* own) {
    for (uint64_t& word : std::span(own, share)) ++word;
  });
  return static_cast<double>(bytes) / std::min({fill, copy, update / 2});
}

}  // namespace

double measure_bandwidth(Device* device, int threads) {
  if (device == nullptr) return on_cpu(threads > 0 ? std::min(threads, all_threads()) : all_threads());
  char* const memory = device->allocate(kLeastBytes);
  const double seconds = best_seconds([&] {
    device->fill(memory, 1, kLeastBytes);
    device->finish();
  });
  device->release_all();
  return kLeastBytes / seconds;
}

}  // namespace dlop::impl::check
