// The one way that this back end starts a kernel. Threads share no memory and wait for no other, so the
// tests' own device can run the same bodies one after another.
#pragma once

#include <algorithm>

#include "backend/backend.h"
#include "backend/cuda/status.h"

#define DLOP_DEVICE __device__ __forceinline__
#define DLOP_UNROLL _Pragma("unroll")

namespace dlop::impl::cuda {

inline constexpr int kBlock = 256;

template <typename Body>
__global__ void __launch_bounds__(kBlock) run_each(int64_t count, const __grid_constant__ Body body) {
  const int64_t step = int64_t{gridDim.x} * kBlock;
  for (int64_t i = int64_t{blockIdx.x} * kBlock + threadIdx.x; i < count; i += step) body(i);
}

// Queues `body(i)` for each i in [0, count), which is not empty. Neighbouring threads get neighbouring i.
template <typename Body>
void for_each(Launch& launch, int64_t count, const Body& body) {
  const auto blocks = static_cast<unsigned>(std::min<int64_t>((count + kBlock - 1) / kBlock, INT32_MAX));
  run_each<<<blocks, kBlock, 0, static_cast<cudaStream_t>(launch.stream())>>>(count, body);
  check(cudaGetLastError(), "start a kernel");
}

DLOP_DEVICE void atomic_max(unsigned long long* at, unsigned long long value) { atomicMax(at, value); }

}  // namespace dlop::impl::cuda
