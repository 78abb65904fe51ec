#include "backend/cpu/onednn/gemm/matmul.h"
#include "backend/cpu/onednn/gemm/product.h"
#include "backend/cpu/onednn/plans.h"

namespace dlop::impl::cpu {
namespace {

class OwnPlan final : public Plan<DlopGemm> {
 public:
  OwnPlan(int threads, bool streamed) : threads_(threads), streamed_(streamed) {}

  void run(Launch& launch, const DlopGemm& gemm) override {
    if (streamed_) return multiply_streamed(launch, threads_, Product::of(gemm));
    multiply_packed(launch, threads_, Product::of(gemm), launch.kept_copy(*gemm.b));
  }

 private:
  int threads_;
  bool streamed_;
};

}  // namespace

std::unique_ptr<Plan<DlopGemm>> plan_gemm(int threads, const DlopGemm& gemm) {
  const GemmPath path = choose_gemm_path(gemm, allowed_instructions());
  if (path.code == GemmCode::kOneDnn) {
    if (auto plan = plan_matmul(threads, gemm, path.depth)) return plan;
  }
  return std::make_unique<OwnPlan>(threads, path.code == GemmCode::kStreamed);
}

}  // namespace dlop::impl::cpu
