// Hands the helpers requests that a test has built, by their address. The host never sees those tensors
// as arguments, so their strides, overlaps and faults reach the helpers as they are.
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
  lib.def("conv(on: f32[1], request: int) -> ()").compute<conv>(dlop::any_device);
  lib.def("activate(on: f32[1], request: int) -> ()").compute<activate>(dlop::any_device);
  lib.def("copy(on: f32[1], source: int, target: int) -> ()").compute<copy>(dlop::any_device);
  lib.def("sum(on: f32[1], source: int, target: int) -> ()").compute<sum>(dlop::any_device);
  lib.def("ranges(like: f32[N], grain: int) -> (start: i64[N])")
      .doc("Where the range of a parallel_for that holds each element starts.")
      .compute<ranges>(dlop::cpu);
}
