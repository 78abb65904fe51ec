// For a plugin's .cu files: kernels on the call's stream. docs/cuda.md is its reference.
#ifndef DLOP_PLUGIN_CUDA_HPP_
#define DLOP_PLUGIN_CUDA_HPP_

#include <cuda_runtime.h>

#include <dlop/plugin.hpp>

namespace dlop {

inline cudaStream_t cuda_stream(const OpResource& res) { return static_cast<cudaStream_t>(res.stream()); }

// Fails the call unless `status` is a success.
inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call is not blamed
  fail(status == cudaErrorMemoryAllocation ? DLOP_OUT_OF_MEMORY : DLOP_FAILED, "CUDA: %s",
       cudaGetErrorString(status));
}

namespace detail {

#ifdef DLOP_DEBUG
// Waits for this file's kernels, unless a graph is being captured, and fails the call if one had a bad index.
static inline void check_indices(cudaStream_t stream) {
  cudaStreamCaptureStatus capture{};
  check_cuda(cudaStreamIsCapturing(stream, &capture));
  if (capture != cudaStreamCaptureStatusNone) return;
  OutOfRange fault{};
  check_cuda(cudaStreamSynchronize(stream));
  check_cuda(cudaMemcpyFromSymbol(&fault, fault_on_device, sizeof fault));
  if (fault.rank == 0) return;
  const OutOfRange none{};
  check_cuda(cudaMemcpyToSymbol(fault_on_device, &none, sizeof none));
  fail_for(fault);
}
#endif

template <class Body>
__global__ void run_each(int64_t count, const Body body) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) body(i);
}

}  // namespace detail

// Fails the call if the kernel that was just launched on its stream could not start. In a debug build it
// waits, and also fails if the kernel used an index out of range.
static inline void check_launch([[maybe_unused]] const OpResource& res) {
  check_cuda(cudaGetLastError());
#ifdef DLOP_DEBUG
  detail::check_indices(cuda_stream(res));
#endif
}

// Queues `body(i)` for each i in [0, count), on a thread each. `body` is copied to the device, so write it
// as `[=] __device__(int64_t i) {...}`. Neighbouring threads get neighbouring i.
template <class Body>
void launch(const OpResource& res, int64_t count, const Body& body) {
  if (count <= 0) return;
  constexpr int kThreads = 256;
  const int64_t blocks = (count - 1) / kThreads + 1;
  const auto grid = static_cast<unsigned>(blocks < INT32_MAX ? blocks : INT32_MAX);
  detail::run_each<<<grid, kThreads, 0, cuda_stream(res)>>>(count, body);
  check_launch(res);
}

}  // namespace dlop

#endif  // DLOP_PLUGIN_CUDA_HPP_
