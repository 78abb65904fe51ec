#pragma once

#include <cuda_runtime_api.h>

#include "base/error.h"

namespace dlop::impl::cuda {

// `action` completes "CUDA could not ...".
inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next launch is not blamed
  fail(status == cudaErrorMemoryAllocation ? DLOP_OUT_OF_MEMORY : DLOP_FAILED, "CUDA could not {}: {}",
       action, cudaGetErrorString(status));
}

// While it lives, this thread may make lasting things, such as handles, without spoiling a capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace dlop::impl::cuda
