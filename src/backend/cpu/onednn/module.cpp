#include <cxxabi.h>
#include <oneapi/dnnl/dnnl.h>
#include <pthread.h>

#include <mutex>

#include "backend/cpu/modules.h"
#include "backend/cpu/onednn/plans.h"
#include "backend/cpu/onednn/primitive.h"

namespace dlop::impl::cpu {
namespace {

bool allows(dnnl_cpu_isa_t isa) { return (dnnl_get_effective_cpu_isa() & isa) == isa; }

Isa find_allowed_isa() {
  if (allows(dnnl_cpu_isa_avx512_core)) return best_isa();
  return allows(dnnl_cpu_isa_avx2) ? std::min(best_isa(), Isa::kAvx2) : Isa::kSse2;
}

const Isa kAllowedIsa = find_allowed_isa();

// oneDNN takes locks while it makes a primitive. A fork waits for that to end, so no child inherits one.
constinit std::mutex planning;

[[gnu::constructor]] void watch_forks() {
  pthread_atfork([] { planning.lock(); }, [] { planning.unlock(); }, [] { planning.unlock(); });
}

template <typename Request, auto kPlanner>
std::unique_ptr<Plan<Request>> plan(int threads, const Request& request) {
  const std::scoped_lock lock(planning);
  const ThreadScope scope(threads);
  try {
    return kPlanner(threads, request);
  } catch (const dnnl::error& error) {
    fail(error.status == dnnl_out_of_memory ? DLOP_OUT_OF_MEMORY : DLOP_UNSUPPORTED, "oneDNN: {}",
         error.what());
  }
}

constexpr OneDnnModule kModule{plan<DlopGemm, plan_gemm>, plan<DlopConv, plan_conv>, plan_activate};

}  // namespace

Isa allowed_isa() { return kAllowedIsa; }

bool has_vnni() { return allows(dnnl_cpu_isa_avx2_vnni) || allows(dnnl_cpu_isa_avx512_core_vnni); }

}  // namespace dlop::impl::cpu

const void* dlop_cpu_module_entry() { return &dlop::impl::cpu::kModule; }

// For oneDNN, under a libstdc++ that is too old to have it: see copy_libdnnl.cpp.
extern "C" [[noreturn, gnu::visibility("default")]] void call_terminate(void* exception) noexcept
    asm("__cxa_call_terminate");

void call_terminate(void* exception) noexcept {
  if (exception != nullptr) abi::__cxa_begin_catch(exception);
  std::terminate();
}
