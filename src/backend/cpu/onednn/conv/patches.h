#pragma once

#include "backend/backend.h"

namespace dlop::impl::cpu {

// Any pass, with dlop's own GEMM. The operands are dense, and f32 or f64.
void convolve_by_patches(Launch& launch, int threads, const DlopConv& conv);

}  // namespace dlop::impl::cpu
