// What the back end asks of cuBLASLt and cuDNN. Each sits in a module of its own, opened at first use, so
// that an op which needs neither runs without them.
#pragma once

#include "backend/backend.h"

namespace dlop::impl::cuda {

// A batch of column-major matrices, as it lies in memory. Strides are in elements.
struct Matrix {
  DLDataType dtype;
  int64_t rows;
  int64_t columns;
  int64_t leading;
  int64_t batch_stride;
  bool transposed;  // whether the product takes its transpose
};

// result = activation(alpha * left @ right + beta * result + bias), with a bias for each row.
struct Matmul {
  Matrix left;
  Matrix right;
  Matrix result;
  int64_t batches;
  bool has_bias;
  bool has_beta;              // whether beta is other than 0
  bool has_scales;            // each then aligned to 16 bytes
  DlopActivation activation;  // none, ReLU or GELU by tanh
  bool allow_tf32;
  uint32_t alignment;  // of every pointer, in bytes; each is aligned to its element besides
};

struct MatmulData {
  const void* left;
  const void* right;
  void* result;
  const void* bias;
  double alpha;
  double beta;
  const float* left_scale = nullptr;
  const float* right_scale = nullptr;
};

// A planner returns null if its library has no algorithm, or only one whose activation would lose a NaN.
using MatmulPlanner = std::unique_ptr<Plan<MatmulData>> (*)(Launch& launch, const Matmul& matmul);
// It gets no bias and no activation, two or three spatial dimensions, and tensors aligned to 16 bytes.
using ConvPlanner = std::unique_ptr<Plan<DlopConv>> (*)(Launch& launch, const DlopConv& conv);

// Each opens its module at first use.
MatmulPlanner matmul_planner();
ConvPlanner conv_planner();

// Plans for any request, which make up with kernels for what the library lacks.
std::unique_ptr<Plan<DlopGemm>> plan_gemm(Backend& backend, MatmulPlanner planner);
std::unique_ptr<Plan<ScaledGemm>> plan_scaled_gemm(Backend& backend, MatmulPlanner planner);
std::unique_ptr<Plan<DlopConv>> plan_conv(Launch& launch, ConvPlanner planner, const DlopConv& conv);
std::unique_ptr<Plan<DlopActivate>> plan_activate();

}  // namespace dlop::impl::cuda

// The modules' exports.
extern "C" {
__attribute__((visibility("default"))) dlop::impl::cuda::MatmulPlanner dlop_matmul_planner();
__attribute__((visibility("default"))) dlop::impl::cuda::ConvPlanner dlop_conv_planner();
}
