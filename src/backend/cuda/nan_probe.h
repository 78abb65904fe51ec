#pragma once

#include <string>

#include "backend/cuda/libraries.h"

namespace dlop::impl::cuda {

// Whether `plan`, which was made for `matmul`, gives NaN for operands that are NaN. cuBLASLt does not say
// what its ReLU makes of one, and each of its kernels may differ.
//
// The plan is tried on a stream and in memory of its own, so the caller's stream is not waited for and may be
// under capture. The answer is kept for the device, the dtypes and `algorithm`, which identifies the kernel.
// If the trial cannot run, the answer is no. Call it under a RelaxedCapture.
bool keeps_nan(const Launch& launch, const Matmul& matmul, Plan<MatmulData>& plan, std::string algorithm);

}  // namespace dlop::impl::cuda
