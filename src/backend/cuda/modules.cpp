// Opens the modules of cuBLASLt and cuDNN. They are found beside this one, through its run path.
#include "backend/cuda/libraries.h"
#include "base/shared_library.h"

namespace dlop::impl::cuda {

MatmulPlanner matmul_planner() {
  static const MatmulPlanner kPlanner =
      SharedLibrary("cuda_gemm.so").find<decltype(dlop_matmul_planner)>("dlop_matmul_planner")();
  return kPlanner;
}

ConvPlanner conv_planner() {
  static const ConvPlanner kPlanner =
      SharedLibrary("cuda_conv.so").find<decltype(dlop_conv_planner)>("dlop_conv_planner")();
  return kPlanner;
}

}  // namespace dlop::impl::cuda
