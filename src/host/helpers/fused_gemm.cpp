// A GEMM with a residual and a second result. The CPU's back end does it all at once; elsewhere it takes
// steps.
#include "host/helpers/dispatcher.h"
#include "host/helpers/gemm_check.h"
#include "host/helpers/operands.h"

namespace dlop::impl {
namespace {

void check_like_c(const View& tensor, const char* name, const View& c) {
  if (tensor.dtype != c.dtype || !std::ranges::equal(shape_of(tensor), shape_of(c)))
    refuse("'{}' must be {}, as 'c' is; got {}", name, describe(c), describe(tensor));
}

}  // namespace

void run_fused_gemm(const HelperSite& site, Dispatchers& dispatchers, const DlopGemm& request,
                    const DLTensor* given_addend, const DLTensor* given_before) {
  const CheckedGemm gemm(site, request);
  const View c(*request.c);
  check_float(c, "c");
  const View addend = given_addend != nullptr ? checked_input(site, given_addend, "addend") : c;
  const View before = given_before != nullptr ? checked_output(site, given_before, "before") : c;
  check_like_c(addend, "addend", c);
  check_like_c(before, "before", c);
  if (is_empty(c)) return;
  const auto check_apart = [&](const View& written, const char* name, const DLTensor* other) {
    if (overlaps_any(written, {&gemm.a, &gemm.b, gemm.has_bias ? &gemm.bias : nullptr, other,
                               same_elements(addend, written) ? nullptr : &addend})) {
      refuse("'{}' is written, so it must not share memory with another operand", name);
    }
  };
  check_apart(c, "c", nullptr);
  if (given_before != nullptr) check_apart(before, "before", &c);

  if (site.launch.device().device_type == kDLCPU && site.replacement(&DlopServices::gemm) == nullptr &&
      is_dense_and_aligned(c) && is_dense_and_aligned(addend) && is_dense_and_aligned(before)) {
    return run_gemm(site, dispatchers, request, {}, {offset_from(c, addend), offset_from(c, before)});
  }
  DlopGemm first = request;
  first.c = &before;
  if (given_before != nullptr) first.activation = DLOP_ACTIVATION_NONE;
  if (request.beta != 0 && !same_elements(addend, before)) copy_helper(site, &addend, &before);
  run_gemm(site, dispatchers, first);
  if (given_before != nullptr)
    run_activate(site, dispatchers, {sizeof(DlopActivate), &before, nullptr, &c, request.activation});
}

}  // namespace dlop::impl
