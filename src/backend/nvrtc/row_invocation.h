#pragma once

#include "backend/rows.h"
#include "expr/cuda_rows.h"

namespace dlop::impl::nvrtc {

// Which kernel a request needs, and how to start it.
struct RowInvocation {
  struct Start {
    int64_t phase;    // the first of the words
    unsigned blocks;  // of the variant's threads()
  };

  explicit RowInvocation(const expr::Schedule& given)
      : schedule(given), uniforms(expr::uniform_arguments(given)) {}

  // It takes the kernel's scratch from the launch.
  void describe(Launch& launch, const RowRequest& request);

  const expr::Schedule& schedule;
  const std::vector<expr::Id> uniforms;
  expr::RowVariant variant;
  std::vector<int64_t> words;  // the kernel's argument
  std::vector<Start> starts;
};

}  // namespace dlop::impl::nvrtc
