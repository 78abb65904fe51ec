#pragma once

#include "backend/elementwise.h"
#include "expr/cuda_source.h"

namespace dlop::impl::nvrtc {

// Which kernel a request needs, and how to start it. One object serves many requests without allocating.
struct Invocation {
  void describe(const DlopElementwise& function, const ElementwiseRequest& request);

  expr::KernelVariant variant;
  std::vector<int64_t> words;  // the kernel's argument
  unsigned blocks = 0;         // of expr::kBlockThreads
};

}  // namespace dlop::impl::nvrtc
