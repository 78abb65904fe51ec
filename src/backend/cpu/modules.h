// The CPU back end's two modules, which keep OpenMP and oneDNN out of libdlop.
#pragma once

#include <atomic>

#include "backend/backend.h"
#include "base/shared_library.h"

namespace dlop::impl::cpu {

struct OpenMpModule {
  // How many threads this thread may use now. `limit` is as Settings::threads.
  int (*thread_count)(int limit);
  // Splits [0, count) evenly into `ranges`, which is at most `threads`.
  DlopStatus (*run)(int threads, int ranges, int64_t count, DlopRangeBody body, void* context);
};

// A plan uses exactly `threads`, so it must be made again when that number changes.
struct OneDnnModule {
  std::unique_ptr<Plan<DlopGemm>> (*plan_gemm)(int threads, const DlopGemm& gemm);
  std::unique_ptr<Plan<DlopConv>> (*plan_conv)(int threads, const DlopConv& conv);
  std::unique_ptr<Plan<DlopActivate>> (*plan_activate)(const DlopActivate& activate);
};

// Opens a module at first use. It holds no lock, which a fork could leave taken for ever.
template <typename Module>
const Module& open_once(const char* name) {
  static constinit std::atomic<const Module*> opened = nullptr;
  const Module* module = opened.load(std::memory_order_acquire);
  if (module == nullptr) [[unlikely]] {
    auto* entry = SharedLibrary::open_module(name).find<const void*()>("dlop_cpu_module_entry");
    if (entry == nullptr) fail(DLOP_LOAD_FAILED, "dlop's module '{}' is from another build", name);
    module = static_cast<const Module*>(entry());
    opened.store(module, std::memory_order_release);
  }
  return *module;
}

}  // namespace dlop::impl::cpu

// Each module's export, which returns its table.
extern "C" __attribute__((visibility("default"))) const void* dlop_cpu_module_entry();
