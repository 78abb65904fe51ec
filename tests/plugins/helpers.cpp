// Hands the helpers requests that a test has built, by their address. The host never sees those tensors
// as arguments, so their strides, overlaps and faults reach the helpers as they are.
#include <dlop/plugin/fused_gemm.h>
#include <dlop/plugin/scaled_gemm.h>

#include <dlop/plugin.hpp>

namespace {

using dlop::Input, dlop::OpResource, dlop::Output;

template <class T>
const T* at(int64_t address) {
  return reinterpret_cast<const T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void gemm(OpResource& res, Input /*on*/, int64_t request) {
  dlop::check(res.raw()->gemm(res.raw(), at<DlopGemm>(request)));
}

void scaled_gemm(OpResource& res, Input a, Input b, dlop::OptionalInput scales, dlop::Mutable c) {
  const DlopGemm request{sizeof request, &a.dl(), &b.dl(), &c.dl(), nullptr, 3, 2, DLOP_ACTIVATION_RELU};
  const float* first = scales ? scales->data<float>() : nullptr;
  const auto* service = res.extension<DlopScaledGemmService>(DLOP_SCALED_GEMM, DLOP_SCALED_GEMM_VERSION);
  dlop::check(service->run(res.raw(), &request, first, scales ? first + scales->numel() - 1 : nullptr));
}

void fused_gemm(OpResource& res, Input /*on*/, int64_t request, int64_t addend, int64_t before) {
  const auto* service = res.extension<DlopFusedGemmService>(DLOP_FUSED_GEMM, DLOP_FUSED_GEMM_VERSION);
  dlop::check(service->run(res.raw(), at<DlopGemm>(request), at<DLTensor>(addend), at<DLTensor>(before)));
}

void conv(OpResource& res, Input /*on*/, int64_t request) {
  dlop::check(res.raw()->conv(res.raw(), at<DlopConv>(request)));
}

void activate(OpResource& res, Input /*on*/, int64_t request) {
  dlop::check(res.raw()->activate(res.raw(), at<DlopActivate>(request)));
}

void copy(OpResource& res, Input /*on*/, int64_t source, int64_t target) {
  dlop::check(res.raw()->copy(res.raw(), at<DLTensor>(source), at<DLTensor>(target)));
}

void sum(OpResource& res, Input /*on*/, int64_t source, int64_t target) {
  dlop::check(res.raw()->sum(res.raw(), at<DLTensor>(source), at<DLTensor>(target)));
}

void ranges(OpResource& res, Input like, Output start, int64_t grain) {
  auto* starts = start.data<int64_t>();
  res.parallel_for(like.numel(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) starts[i] = begin;
  });
}

}  // namespace

DLOP_LIBRARY(helpers, lib) {
  lib.def("gemm(on: f32[1], request: int) -> ()").compute<gemm>(dlop::any_device);
  lib.def("scaled_gemm(a: T[M, K], b: T[K, N], scales: f32[S]?, c: mut f32[M, N]) -> ()")
      .doc("c = relu(3 * scales[0] * scales[-1] * a @ b + 2 * c)")
      .compute<scaled_gemm>(dlop::any_device);
  lib.def("fused_gemm(on: f32[1], request: int, addend: int, before: int) -> ()")
      .compute<fused_gemm>(dlop::any_device);
  lib.def("conv(on: f32[1], request: int) -> ()").compute<conv>(dlop::any_device);
  lib.def("activate(on: f32[1], request: int) -> ()").compute<activate>(dlop::any_device);
  lib.def("copy(on: f32[1], source: int, target: int) -> ()").compute<copy>(dlop::any_device);
  lib.def("sum(on: f32[1], source: int, target: int) -> ()").compute<sum>(dlop::any_device);
  lib.def("ranges(like: f32[N], grain: int) -> (start: i64[N])")
      .doc("Where the range of a parallel_for that holds each element starts.")
      .compute<ranges>(dlop::cpu);
}
