// Stand-ins for cuBLASLt and cuDNN: plain loops, with limits like those that NVIDIA documents.
#pragma once

#include "backend/cuda/libraries.h"

namespace simulated {

// An old GPU has no 8-bit products, no epilogues, and no 16-bit convolutions.
inline bool is_old = false;
inline int64_t plans_made = 0;
inline int64_t products_run = 0;

std::unique_ptr<dlop::impl::Plan<dlop::impl::cuda::MatmulData>> plan_matmul(
    dlop::impl::Launch& launch, const dlop::impl::cuda::Matmul& matmul);
std::unique_ptr<dlop::impl::Plan<DlopConv>> plan_products(dlop::impl::Launch& launch, const DlopConv& conv);

}  // namespace simulated
