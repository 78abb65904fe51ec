#pragma once

#include <dlop/host.h>

#include <atomic>

#include "backend/backend.h"
#include "host/spare_memory.h"

namespace dlop::impl {

// An embedder's services, settings and generator, shared by threads without a lock.
class Context {
 public:
  explicit Context(const DlopServices* given);

  const DlopServices& services() const { return services_; }
  SpareMemory& spare_memory() { return spare_memory_; }

  Settings settings() const { return {threads_, allow_tf32_, deterministic_, trace_}; }
  void set(DlopSetting setting, int64_t value);

  void set_random_state(uint64_t seed, uint64_t offset);
  DlopRandomKey next_key(uint32_t draws) { return {seed_, offset_.fetch_add(uint64_t{4} * draws)}; }

 private:
  DlopServices services_{};
  SpareMemory spare_memory_;
  std::atomic<int> threads_ = 0;
  std::atomic<bool> allow_tf32_ = false;
  std::atomic<bool> deterministic_ = false;
  std::atomic<bool> trace_ = false;
  std::atomic<uint64_t> seed_ = 0;
  std::atomic<uint64_t> offset_ = 0;
};

}  // namespace dlop::impl
