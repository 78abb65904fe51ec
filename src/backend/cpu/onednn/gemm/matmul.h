#pragma once

#include "backend/backend.h"

namespace dlop::impl::cpu {

// A GEMM by oneDNN, on operands that are padded with zeros to K = `depth`. Null if it has no tuned code for
// it.
std::unique_ptr<Plan<DlopGemm>> plan_matmul(int threads, const DlopGemm& gemm, int64_t depth);

}  // namespace dlop::impl::cpu
