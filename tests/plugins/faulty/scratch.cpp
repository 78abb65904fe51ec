// Faults in the scratch memory of parallel_for, and an op with none.
#include <dlop/plugin.hpp>

template <int kUnwritten, int kExtra>
void staged(dlop::OpResource& res, dlop::Input x, dlop::Output y) {
  const int64_t n = x.numel();
  res.parallel_for<float>(1, 1, n, [&](int64_t /*begin*/, int64_t /*end*/, dlop::Row<float> scratch) {
    volatile float* const kept = scratch.data();
    for (int64_t i = kUnwritten; i < n + kExtra; ++i) kept[i] = i < n ? x.data<float>()[i] : 0;
    for (int64_t i = 0; i < n; ++i) y.data<float>()[i] = kept[i];
  });
}

DLOP_LIBRARY(scratch, lib) {
  lib.def("sound(x: f32[N]) -> (y: f32[N])").compute<staged<0, 0>>();
  lib.def("unwritten(x: f32[N]) -> (y: f32[N])").compute<staged<1, 0>>();
  lib.def("overruns(x: f32[N]) -> (y: f32[N])").compute<staged<0, 1>>();
}
