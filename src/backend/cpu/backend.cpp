#include <cstdlib>
#include <cstring>

#include "backend/cpu/memory.h"
#include "backend/cpu/modules.h"
#include "backend/cpu/operations.h"
#include "backend/cpu/threads.h"

namespace dlop::impl::cpu {
namespace {

const OneDnnModule& onednn() { return open_once<OneDnnModule>("onednn"); }

// Plans again when the number of threads changes: by OpenMP's setting, in a parallel region, or by a fork.
template <typename Request>
class ThreadedPlan final : public Plan<Request> {
 public:
  using Planner = std::unique_ptr<Plan<Request>> (*)(int threads, const Request& request);

  explicit ThreadedPlan(Planner planner) : planner_(planner) {}

  void run(Launch& launch, const Request& request) override {
    if (const int threads = thread_count(launch.settings().threads); threads != threads_) {
      plan_ = planner_(threads, request);
      threads_ = threads;
    }
    plan_->run(launch, request);
  }

 private:
  Planner planner_;
  std::unique_ptr<Plan<Request>> plan_;
  int threads_ = 0;
};

class CpuBackend final : public Backend {
 public:
  int32_t exchange_device(int32_t device_id) override { return device_id; }
  bool capturing(void* /*stream*/) override { return false; }
  void begin_trace(const char* /*name*/) override {}
  void end_trace() noexcept override {}

  void* allocate(size_t bytes, void* /*stream*/) override { return cpu::allocate(bytes); }
  void release(void* memory, void* /*stream*/) noexcept override { std::free(memory); }

  void read_back(Launch& /*launch*/, const void* from, void* to, size_t bytes) override {
    std::memmove(to, from, bytes);
  }
  void zero(Launch& launch, void* memory, size_t bytes) override {
    launch.parallel_for(static_cast<int64_t>(bytes), 4 * kGrainBytes, [=](int64_t begin, int64_t end) {
      std::memset(static_cast<char*>(memory) + begin, 0, end - begin);
    });
  }
  void copy(Launch& launch, const DLTensor& from, const DLTensor& to) override {
    cpu::copy(launch, from, to);
  }
  void sum(Launch& launch, const DLTensor& from, const DLTensor& to) override { cpu::sum(launch, from, to); }

  std::optional<IndexFault> find_index_fault(Launch& launch, const DLTensor& indices, int64_t limit,
                                             bool is_indptr) override {
    return cpu::find_index_fault(launch, indices, limit, is_indptr);
  }

  bool takes_channels_last(DLDataType dtype) const override { return dtype != kF64; }

  std::unique_ptr<Plan<DlopGemm>> plan(Launch& /*launch*/, const DlopGemm& /*gemm*/) override {
    return std::make_unique<ThreadedPlan<DlopGemm>>(onednn().plan_gemm);
  }
  std::unique_ptr<Plan<DlopConv>> plan(Launch& /*launch*/, const DlopConv& /*conv*/) override {
    return std::make_unique<ThreadedPlan<DlopConv>>(onednn().plan_conv);
  }
  std::unique_ptr<Plan<DlopActivate>> plan(Launch& /*launch*/, const DlopActivate& activate) override {
    return onednn().plan_activate(activate);
  }
};

// A union runs no destructor, so calls made while the process exits still find the back end.
union Lasting {
  constexpr Lasting() : backend() {}
  ~Lasting() {}
  CpuBackend backend;
};
constinit Lasting lasting;

}  // namespace
}  // namespace dlop::impl::cpu

dlop::impl::Backend& dlop::impl::cpu_backend() { return cpu::lasting.backend; }
