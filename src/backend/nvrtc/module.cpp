// Generated ops on CUDA: a kernel for each kind of layout, built at first use.
#include <map>
#include <mutex>

#include "backend/cuda/imports.h"
#include "backend/cuda/status.h"
#include "backend/nvrtc/compiler.h"
#include "backend/nvrtc/invocation.h"
#include "backend/nvrtc/row_invocation.h"

namespace dlop::impl::nvrtc {
namespace {

using cuda::check;

// A kernel stays loaded, as a plugin does, since a captured graph may still run it.
class LoadedKernels {
 public:
  // Never destroyed, since CUDA may be gone by then.
  static LoadedKernels& all() {
    static auto& loaded = *new LoadedKernels;
    return loaded;
  }

  cudaKernel_t get(const std::string& source, int capability) {
    const std::scoped_lock lock(mutex_);
    Loaded& loaded = kernels_[{capability, source}];
    if (loaded.kernel != nullptr) return loaded.kernel;
    if (loaded.code.empty()) loaded.code = compile(source, capability);
    cudaLibrary_t library = nullptr;
    check(cudaLibraryLoadData(&library, loaded.code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
          "load a generated kernel");
    check(cudaLibraryGetKernel(&loaded.kernel, library, expr::kKernelName), "find a generated kernel");
    return loaded.kernel;
  }

 private:
  struct Loaded {
    std::string code;
    cudaKernel_t kernel = nullptr;
  };
  std::mutex mutex_;
  std::map<std::pair<int, std::string>, Loaded> kernels_;
};

int capability_of(int device) {
  int major = 0;
  int minor = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device), "describe the device");
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device), "describe the device");
  return 10 * major + minor;
}

// The kernels that one plan has lately started.
template <typename Variant>
class RecentKernels {
 public:
  template <typename Source>
  void start(Launch& launch, const Source& source, const Variant& variant, unsigned blocks, void* words) {
    check(cudaLaunchKernel(kernel_for(launch.device(), source, variant), dim3(blocks),
                           dim3(variant.threads()), &words, 0, static_cast<cudaStream_t>(launch.stream())),
          "start a generated kernel");
  }

 private:
  static constexpr size_t kMostKept = 16;

  template <typename Source>
  cudaKernel_t kernel_for(DLDevice device, const Source& source, const Variant& wanted) {
    for (const auto& [variant, kernel] : recent_) {
      if (variant == wanted) return kernel;
    }
    const cuda::RelaxedCapture relaxed;
    const std::string text = expr::cuda_source(source, wanted);
    if (recent_.size() == kMostKept) recent_.erase(recent_.begin());
    return recent_.emplace_back(wanted, LoadedKernels::all().get(text, capability_of(device.device_id)))
        .second;
  }

  std::vector<std::pair<Variant, cudaKernel_t>> recent_;
};

class CudaElementwise final : public ElementwisePlan {
 public:
  explicit CudaElementwise(const DlopElementwise& function) : function_(function) {}

  void run(Launch& launch, const ElementwiseRequest& request) override {
    call_.describe(function_, request);
    kernels_.start(launch, function_, call_.variant, call_.blocks, call_.words.data());
  }

 private:
  const DlopElementwise function_;
  Invocation call_;
  RecentKernels<expr::KernelVariant> kernels_;
};

class CudaRows final : public RowPlan {
 public:
  explicit CudaRows(const expr::Schedule& schedule) : call_(schedule) {}

  void run(Launch& launch, const RowRequest& request) override {
    call_.describe(launch, request);
    for (const auto& [phase, blocks] : call_.starts) {
      call_.words[0] = phase;
      kernels_.start(launch, call_.schedule, call_.variant, blocks, call_.words.data());
    }
  }

 private:
  RowInvocation call_;
  RecentKernels<expr::RowVariant> kernels_;
};

std::unique_ptr<ElementwisePlan> plan(const DlopElementwise& function) {
  return std::make_unique<CudaElementwise>(function);
}

std::unique_ptr<RowPlan> plan_rows(const expr::Schedule& schedule, std::span<const DlopPass> /*compiled*/) {
  return std::make_unique<CudaRows>(schedule);
}

}  // namespace
}  // namespace dlop::impl::nvrtc

dlop::impl::ElementwisePlanner dlop_elementwise_planner() {
  dlop::impl::cuda::open_imports();
  return dlop::impl::nvrtc::plan;
}

dlop::impl::RowPlanner dlop_row_planner() {
  dlop::impl::cuda::open_imports();
  return dlop::impl::nvrtc::plan_rows;
}
