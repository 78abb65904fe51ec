#pragma once

#include "backend/backend.h"
#include "backend/cpu/isa.h"

namespace dlop::impl::cpu {

// The widest vectors that this CPU has and that ONEDNN_MAX_CPU_ISA allows.
Isa allowed_isa();
// Whether 8-bit products can be summed in 32 bits, where they cannot saturate.
bool has_vnni();

std::unique_ptr<Plan<DlopGemm>> plan_gemm(int threads, const DlopGemm& gemm);
std::unique_ptr<Plan<DlopConv>> plan_conv(int threads, const DlopConv& conv);
std::unique_ptr<Plan<DlopConv>> plan_f64_conv(int threads);
std::unique_ptr<Plan<DlopActivate>> plan_activate(const DlopActivate& activate);

}  // namespace dlop::impl::cpu
