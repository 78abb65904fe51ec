#include <oneapi/dnnl/dnnl.h>

#include "backend/cpu/modules.h"
#include "backend/cpu/onednn/plans.h"

namespace dlop::impl::cpu {
namespace {

bool allows(dnnl_cpu_isa_t isa) { return (dnnl_get_effective_cpu_isa() & isa) == isa; }

Isa find_allowed_isa() {
  if (allows(dnnl_cpu_isa_avx512_core)) return best_isa();
  return allows(dnnl_cpu_isa_avx2) ? std::min(best_isa(), Isa::kAvx2) : Isa::kSse2;
}

const Isa kAllowedIsa = find_allowed_isa();

constexpr OneDnnModule kModule{plan_gemm, plan_conv, plan_activate};

}  // namespace

Isa allowed_isa() { return kAllowedIsa; }

Instructions allowed_instructions() {
  return {.vnni = allows(dnnl_cpu_isa_avx2_vnni) || allows(dnnl_cpu_isa_avx512_core_vnni),
          .bf16 = allows(dnnl_cpu_isa_avx512_core_bf16),
          .f16 = allows(dnnl_cpu_isa_avx512_core_fp16),
          .amx = allows(dnnl_cpu_isa_avx512_core_amx),
          .amx_f16 = allows(dnnl_cpu_isa_avx512_core_amx_fp16)};
}

}  // namespace dlop::impl::cpu

const void* dlop_cpu_module_entry() { return &dlop::impl::cpu::kModule; }
