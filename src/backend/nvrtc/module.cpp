// Elementwise functions on CUDA: a kernel for each kind of layout, built at first use.
#include <map>
#include <mutex>

#include "backend/cuda/status.h"
#include "backend/nvrtc/compiler.h"
#include "backend/nvrtc/invocation.h"

namespace dlop::impl::nvrtc {
namespace {

using cuda::check;

// A kernel stays loaded, as a plugin does, since a captured graph may still run it.
class LoadedKernels {
 public:
  cudaKernel_t get(const std::string& source, int capability) {
    const std::scoped_lock lock(mutex_);
    Loaded& loaded = kernels_[{capability, source}];
    if (loaded.kernel != nullptr) return loaded.kernel;
    if (loaded.code.empty()) loaded.code = compile(source, capability);
    cudaLibrary_t library = nullptr;
    check(cudaLibraryLoadData(&library, loaded.code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
          "load an elementwise kernel");
    check(cudaLibraryGetKernel(&loaded.kernel, library, codegen::kKernelName), "find an elementwise kernel");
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

class CudaElementwise final : public ElementwisePlan {
 public:
  explicit CudaElementwise(const DlopElementwise& function) : function_(function) {}

  void run(Launch& launch, const ElementwiseRequest& request) override {
    invocation_.describe(function_, request);
    void* argument = invocation_.words.data();
    check(
        cudaLaunchKernel(kernel_for(launch.device()), dim3(invocation_.blocks), dim3(codegen::kBlockThreads),
                         &argument, 0, static_cast<cudaStream_t>(launch.stream())),
        "start an elementwise kernel");
  }

 private:
  static constexpr size_t kMostKept = 16;

  cudaKernel_t kernel_for(DLDevice device) {
    for (const auto& [variant, kernel] : recent_) {
      if (variant == invocation_.variant) return kernel;
    }
    // Never destroyed, since CUDA may be gone by then.
    static auto& loaded = *new LoadedKernels;
    const cuda::RelaxedCapture relaxed;
    const std::string source = codegen::cuda_source(function_, invocation_.variant);
    if (recent_.size() == kMostKept) recent_.erase(recent_.begin());
    return recent_.emplace_back(invocation_.variant, loaded.get(source, capability_of(device.device_id)))
        .second;
  }

  const DlopElementwise function_;
  Invocation invocation_;
  std::vector<std::pair<codegen::KernelVariant, cudaKernel_t>> recent_;
};

std::unique_ptr<ElementwisePlan> plan(const DlopElementwise& function) {
  return std::make_unique<CudaElementwise>(function);
}

}  // namespace
}  // namespace dlop::impl::nvrtc

dlop::impl::ElementwisePlanner dlop_elementwise_planner() { return dlop::impl::nvrtc::plan; }
