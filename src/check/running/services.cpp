#include "check/running/services.h"

#include <dlfcn.h>

#include <atomic>
#include <thread>
#include <utility>

#include "check/calls/case.h"
#include "check/running/collide.h"
#include "check/running/interleave.h"
#include "check/running/scratch.h"

namespace dlop::impl::check {
namespace {

const ServiceScope* services = nullptr;
std::atomic<int> splits = 0;                // in the last run
void (*set_openmp_threads)(int) = nullptr;  // if a plugin has OpenMP loops of its own

// The host rounds a request up before the context's allocator sees it, which would hide a short overrun. So
// the size is noted on its way in, which also tells a kernel's requests from the host's own.
decltype(DlopOpResource::workspace) hosts_workspace = nullptr;
thread_local std::optional<size_t> asked;
thread_local char* kernels_stack = nullptr;  // above the frames of the kernel that this thread is in

DlopStatus note_workspace(DlopOpResource* self, size_t bytes, void** memory) {
  asked = bytes;
  const DlopStatus status = hosts_workspace(self, bytes, memory);
  asked.reset();
  return status;
}

// Stands in for a kernel, whose own definition is the context.
DlopStatus compute(const DlopCall* call) {
  const auto& kernel = *static_cast<const DlopKernel*>(call->context);
  if (call->resource->workspace != note_workspace) {
    hosts_workspace = std::exchange(call->resource->workspace, note_workspace);
  }
  DlopCall own = *call;
  own.context = kernel.context;
  char* const outer = std::exchange(kernels_stack, static_cast<char*>(__builtin_frame_address(0)));
  const DlopStatus status = kernel.compute(&own);
  kernels_stack = outer;
  return status;
}

DlopStatus create_state(void* context, DlopOpResource* resource, void** state) {
  const auto& kernel = *static_cast<const DlopKernel*>(context);
  return kernel.create_state(kernel.context, resource, state);
}

DlopStatus destroy_state(void* context, void* state) {
  const auto& kernel = *static_cast<const DlopKernel*>(context);
  return kernel.destroy_state(kernel.context, state);
}

DlopStatus allocate(void* /*user*/, DLDevice device, void* /*stream*/, size_t /*bytes*/, void** memory) {
  if (!asked || device.device_type != kDLCPU) return DLOP_UNSUPPORTED;
  *memory = services->tensors.workspace(*asked, services->workspace_fill);
  return *memory != nullptr ? DLOP_OK : DLOP_UNSUPPORTED;
}

// The memory goes with the run's tensors, once its margins have been checked.
DlopStatus release(void* /*user*/, DLDevice /*device*/, void* /*stream*/, void* /*memory*/) {
  return DLOP_OK;
}

DlopStatus parallel_for(void* /*user*/, int64_t count, int64_t grain, DlopRangeBody body, void* context) {
  if (services != nullptr && services->last_items)
    return body(context, count - std::min(count, services->last_items(count, grain)), count);
  const int64_t ranges = std::min<int64_t>(services != nullptr ? services->threads : 1, count / grain);
  if (ranges == 1) return body(context, 0, count);
  std::atomic<DlopStatus> result = DLOP_OK;
  const auto run_range = [&](int64_t range) {
    const auto start = [&](int64_t at) { return count / ranges * at + std::min(at, count % ranges); };
    if (const DlopStatus status = body(context, start(range), start(range + 1)); status != DLOP_OK)
      result = status;
  };
  // Counting instructions is slow, and an op may have very many loops.
  constexpr int kMostPauses = 4;
  const auto range_job = [&](int64_t range) { return [&run_range, range] { run_range(range); }; };
  const int split = ++splits;
  if (split <= kMostPauses && services->turns == Turns::Paused) {
    interleave(services->pause_after, range_job(0), range_job(1));
    return result;
  }
  // The kernel's own variables lie between its frame and this one.
  if (split <= kMostPauses && services->turns == Turns::Colliding && ranges == 3 &&
      kernels_stack != nullptr) {
    std::vector<std::span<char>> memory = services->tensors.writable();
    memory.emplace_back(static_cast<char*>(__builtin_frame_address(0)), kernels_stack);
    char* const own = std::exchange(kernels_stack, nullptr);
    collide(memory, range_job(2), range_job(0), range_job(1));
    kernels_stack = own;
    return result;
  }
  std::atomic<int64_t> waiting = ranges;
  std::vector<std::jthread> threads;
  for (int64_t range = ranges - 1; range >= 0; --range) {
    if (services->turns == Turns::Reversed || services->turns == Turns::Colliding) {
      run_range(range);
      continue;
    }
    threads.emplace_back([&, range] {
      // They start together, to give a race its chance.
      for (--waiting; waiting > 0;) std::this_thread::yield();
      run_range(range);
    });
  }
  threads.clear();
  return result;
}

}  // namespace

const host::Context& checking_context() {
  static const host::Context kContext = [] {
    const DlopServices services{sizeof services, nullptr, allocate, release, parallel_for};
    host::Context made(&services);
    made.set(DLOP_SETTING_DETERMINISTIC, 1);
    return made;
  }();
  return kContext;
}

ServiceScope::ServiceScope(GuardedTensors& run_tensors, uint8_t fill, int thread_count, Turns how, int pause)
    : tensors(run_tensors), workspace_fill(fill), threads(thread_count), turns(how), pause_after(pause) {
  splits = 0;
  services = this;
  watch_scratch(fill);
  if (set_openmp_threads != nullptr) set_openmp_threads(threads);
}

ServiceScope::~ServiceScope() {
  services = nullptr;
  watch_scratch({});
}

bool was_split() { return splits > 0; }

void instrument(const DlopLibrary& library) {
  if (void* plugin = dlopen(library.path, RTLD_LAZY | RTLD_NOLOAD)) {
    if (void* setter = dlsym(plugin, "omp_set_num_threads")) {
      set_openmp_threads = reinterpret_cast<decltype(set_openmp_threads)>(setter);
    }
  }
  for (const Op* op : forms_of(library)) {
    // The registry's copy of the definition, which no call has been bound to yet.
    auto* kernel = const_cast<DlopKernel*>(op->kernel_for(kDLCPU));
    if (kernel == nullptr || kernel->compute == compute) continue;
    kernel->context = new DlopKernel(*kernel);  // which lasts as long as the registry
    kernel->compute = compute;
    if (kernel->create_state == nullptr) continue;
    kernel->create_state = create_state;
    kernel->destroy_state = destroy_state;
  }
}

}  // namespace dlop::impl::check
