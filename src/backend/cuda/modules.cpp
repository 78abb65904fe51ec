// Opens the modules of cuBLASLt and cuDNN. They are found beside this one, through its run path.
#include "backend/cuda/libraries.h"
#include "base/shared_library.h"

namespace dlop::impl::cuda {
namespace {

template <typename Entry>
auto open_planner(const char* module, const char* entry, const char* library, const char* package) {
  try {
    return SharedLibrary(module).find<Entry>(entry)();
  } catch (const Error& error) {
    fail(DLOP_UNSUPPORTED, "cannot load {}, which comes with PyTorch and as the package {}: {}", library,
         package, error.what());
  }
}

}  // namespace

MatmulPlanner matmul_planner() {
  static const MatmulPlanner kPlanner = open_planner<decltype(dlop_matmul_planner)>(
      "cuda_gemm.so", "dlop_matmul_planner", "cuBLASLt 13", "nvidia-cublas");
  return kPlanner;
}

ConvPlanner conv_planner() {
  static const ConvPlanner kPlanner = open_planner<decltype(dlop_conv_planner)>(
      "cuda_conv.so", "dlop_conv_planner", "cuDNN 9", "nvidia-cudnn-cu13");
  return kPlanner;
}

}  // namespace dlop::impl::cuda
