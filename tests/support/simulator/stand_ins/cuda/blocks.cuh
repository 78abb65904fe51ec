// Stands in for the standard ops' header of this name.
#pragma once

#include <dlop/plugin/cuda.hpp>

#include "coroutines.h"

#define DLOP_UNROLL
#define __shared__ static  // NOLINT(bugprone-reserved-identifier)

namespace standard::cuda {

using std::sqrt;

// NOLINTBEGIN(bugprone-reserved-identifier)
inline void __syncthreads() { Block::one().wait_for_block(); }

template <class W>
W __shfl_xor_sync(unsigned /*mask*/, W value, int gap) {
  return static_cast<W>(Block::one().exchange(value, gap));
}
// NOLINTEND(bugprone-reserved-identifier)

template <class Body>
void launch_blocks(const dlop::OpResource& res, int64_t blocks, int threads, const Body& body) {
  if (blocks < 1 || threads < 32 || threads > 1024 || threads % 32 != 0) {
    dlop::fail(DLOP_FAILED, "a kernel was started with %lld blocks of %d threads",
               static_cast<long long>(blocks), threads);
  }
  simulated::launch(res.stream(), [blocks, threads, body] {
    gridDim.x = blocks;
    blockDim.x = threads;
    for (blockIdx.x = blocks; blockIdx.x-- > 0;) Block::one().run(body);
  });
}

inline int multiprocessors(const dlop::OpResource& /*res*/) { return 2; }

}  // namespace standard::cuda
