// Which code computes a GEMM or a convolution. Some of oneDNN's kernels give wrong
// numbers, or crash, on some geometries, so they get only those on which they have matched a reference.
// docs/helpers.md says on which CPUs that was.
#pragma once

#include <lib_api.h>

namespace dlop::impl::cpu {

// The narrow types that a CPU has instructions for, and that ONEDNN_MAX_CPU_ISA allows.
struct Instructions {
  bool vnni = false;  // sums 8-bit products in 32 bits, where they cannot saturate
  bool bf16 = false;
  bool f16 = false;
  bool amx = false;
  bool amx_f16 = false;
};

enum class GemmCode { kTiny, kStreamed, kPacked, kOneDnn };

struct GemmPath {
  GemmCode code;
  int64_t depth;  // K, or more if a and b must be padded with zeros
};

// Requests are in the form that back ends take. Their data is not looked at.
GemmPath choose_gemm_path(const DlopGemm& gemm, Instructions has);

// For f32 and narrower. False if a gradient must go by patches and dlop's own GEMM.
bool onednn_may_convolve(const DlopConv& conv);
// The dtype in which oneDNN convolves: that of the operands, or f32.
DLDataType choose_conv_dtype(const DlopConv& conv, Instructions has);

}  // namespace dlop::impl::cpu
