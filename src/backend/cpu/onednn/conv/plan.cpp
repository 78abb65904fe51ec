#include "backend/cpu/onednn/conv/describe.h"
#include "backend/cpu/onednn/conv/patches.h"
#include "backend/cpu/onednn/plans.h"

namespace dlop::impl::cpu {
namespace {

// oneDNN has no f64.
class F64Plan final : public Plan<DlopConv> {
 public:
  explicit F64Plan(int threads) : threads_(threads) {}

  void run(Launch& launch, const DlopConv& conv) override { convolve_by_patches(launch, threads_, conv); }

 private:
  int threads_;
};

// oneDNN's 16-bit kernels multiply in pairs, and fill a pair up with a zero and whatever element lies next.
// So an infinity or a NaN can spread to results that it has no part in. A result with a NaN is done again in
// f32.
class ConvPlan final : public Plan<DlopConv> {
 public:
  ConvPlan(int threads, const DlopConv& conv)
      : threads_(threads), first_(make(conv, allowed_instructions())) {}

  void run(Launch& launch, const DlopConv& conv) override {
    if (first_->run(launch, conv)) return;
    if (!in_f32_) in_f32_ = make(conv, {});
    in_f32_->run(launch, conv);
  }

 private:
  std::unique_ptr<ConvPass> make(const DlopConv& conv, Instructions has) const {
    return (conv.pass == DLOP_CONV_FORWARD ? make_forward_pass : make_gradient_pass)(threads_, conv, has);
  }

  int threads_;
  std::unique_ptr<ConvPass> first_;
  std::unique_ptr<ConvPass> in_f32_;
};

}  // namespace

std::unique_ptr<Plan<DlopConv>> plan_conv(int threads, const DlopConv& conv) {
  if (conv.x->dtype == kF64) return std::make_unique<F64Plan>(threads);
  return std::make_unique<ConvPlan>(threads, conv);
}

}  // namespace dlop::impl::cpu
