#include "host/helpers/dispatcher.h"
#include "host/helpers/operands.h"

namespace dlop::impl {

struct PlannedHelpers::Plans : Dispatchers {};

PlannedHelpers::PlannedHelpers() : plans_(std::make_unique<Plans>()) {}
PlannedHelpers::~PlannedHelpers() = default;

void PlannedHelpers::gemm(const HelperSite& site, const DlopGemm* request) {
  run_helper("gemm", [&] { run_gemm(site, *plans_, read_request(request)); });
}

void PlannedHelpers::scaled_gemm(const HelperSite& site, const DlopGemm* request, GemmScales scales) {
  run_helper("gemm", [&] {
    if (scales[0] == nullptr || scales[1] == nullptr) refuse("the scales must not be null");
    run_gemm(site, *plans_, read_request(request), scales);
  });
}

void PlannedHelpers::fused_gemm(const HelperSite& site, const DlopGemm* request, const DLTensor* addend,
                                const DLTensor* before) {
  run_helper("gemm", [&] { run_fused_gemm(site, *plans_, read_request(request), addend, before); });
}

void PlannedHelpers::conv(const HelperSite& site, const DlopConv* request) {
  run_helper("conv", [&] { run_conv(site, *plans_, read_request(request)); });
}

void PlannedHelpers::activate(const HelperSite& site, const DlopActivate* request) {
  run_helper("activate", [&] { run_activate(site, *plans_, read_request(request)); });
}

}  // namespace dlop::impl
