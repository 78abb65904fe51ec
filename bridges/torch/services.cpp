#include "services.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>

#include "operand.h"

namespace dlop::torch {
namespace {

constinit std::atomic<bool> forked = false;

[[gnu::constructor]] void watch_forks() {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

struct Ranges {
  int64_t items;
  int64_t count;
  DlopRangeBody body;
  void* context;
  std::atomic<DlopStatus> status = DLOP_OK;

  int64_t start(int64_t range) const { return items / count * range + std::min(range, items % count); }

  static void run(int64_t first, int64_t end, void* self) {
    auto& ranges = *static_cast<Ranges*>(self);
    const DlopStatus status = ranges.body(ranges.context, ranges.start(first), ranges.start(end));
    if (status != DLOP_OK) ranges.status = status;
  }
};

}  // namespace

HelperSettings (*read_helper_settings)(bool) = nullptr;

Services::Services()
    : table_{.struct_size = sizeof(DlopServices),
             .user = this,
             .allocate = allocate,
             .release = release,
             .parallel_for = parallel_for,
             .gemm = apply_settings<DlopGemm>,
             .conv = apply_settings<DlopConv>,
             .flags = DLOP_SERVICES_NOT_FOR_CPU},
      context_(&table_) {}

void Services::begin_call() {
  set_for_convolution_.reset();
  uint32_t threads = 0;
  check(shim.num_threads(&threads));
  if (threads != threads_) context_.set(DLOP_SETTING_THREADS, threads);
  threads_ = threads;
}

// PyTorch's CUDA allocator orders memory by the current stream, which is the call's.
DlopStatus Services::allocate(void* self, DLDevice device, void* /*stream*/, size_t bytes,
                              void** memory) try {
  auto size = static_cast<int64_t>(bytes);
  DLTensor request{.device = device, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size};
  Tensor loan = torch::allocate(request);
  if (loan == nullptr) return DLOP_OUT_OF_MEMORY;
  *memory = static_cast<Services*>(self)->loans_.emplace_back(request.data, std::move(loan)).first;
  return DLOP_OK;
} catch (const std::exception&) {
  return DLOP_OUT_OF_MEMORY;
}

DlopStatus Services::release(void* self, DLDevice /*device*/, void* /*stream*/, void* memory) {
  auto& loans = static_cast<Services*>(self)->loans_;
  const auto newest_first =
      std::find_if(loans.rbegin(), loans.rend(), [&](const auto& loan) { return loan.first == memory; });
  loans.erase(std::prev(newest_first.base()));
  return DLOP_OK;
}

DlopStatus Services::parallel_for(void* self, int64_t count, int64_t grain, DlopRangeBody body,
                                  void* context) {
  // In a forked child, PyTorch's OpenMP waits for ever on threads that only the parent has.
  if (forked) return body(context, 0, count);
  Ranges ranges{count, std::min<int64_t>(static_cast<Services*>(self)->threads_, count / grain), body,
                context};
  if (shim.parallel_for(0, ranges.count, 1, Ranges::run, &ranges) != 0) return DLOP_FAILED;
  return ranges.status;
}

// Reading the settings needs the GIL, and they change nothing on the CPU, so only a call that uses a helper
// on a GPU pays for it. The host chose a plan by the old settings, so the request is made again, and that one
// is passed on to dlop's own service.
template <typename Request>
DlopStatus Services::apply_settings(void* self, DlopOpResource* resource, const Request* request) try {
  constexpr bool kConvolution = std::is_same_v<Request, DlopConv>;
  Services& services = *static_cast<Services*>(self);
  if (services.set_for_convolution_ == kConvolution) return DLOP_UNSUPPORTED;
  const HelperSettings settings = read_helper_settings(kConvolution);
  services.set_for_convolution_ = kConvolution;
  if (settings == services.settings_) return DLOP_UNSUPPORTED;
  services.context_.set(DLOP_SETTING_ALLOW_TF32, settings.allow_tf32);
  services.context_.set(DLOP_SETTING_DETERMINISTIC, settings.deterministic);
  services.settings_ = settings;
  if constexpr (kConvolution) {
    return resource->conv(resource, request);
  } else {
    return resource->gemm(resource, request);
  }
} catch (const std::exception& error) {
  return resource->fail(resource, DLOP_FAILED, error.what());
}

}  // namespace dlop::torch
