#pragma once

#include "backend/backend.h"
#include "backend/cpu/isa.h"
#include "backend/cpu/onednn/paths.h"

namespace dlop::impl::cpu {

// The widest vectors that this CPU has and that ONEDNN_MAX_CPU_ISA allows.
Isa allowed_isa();
Instructions allowed_instructions();

std::unique_ptr<Plan<DlopGemm>> plan_gemm(int threads, const DlopGemm& gemm);
std::unique_ptr<Plan<DlopConv>> plan_conv(int threads, const DlopConv& conv);
std::unique_ptr<Plan<DlopActivate>> plan_activate(const DlopActivate& activate);

}  // namespace dlop::impl::cpu
