// The kernel of bench_call.py as a dlop plugin. call_add_tvm.cpp has the same body.
#include <dlop/plugin.hpp>

void add(dlop::Input a, dlop::Input b, dlop::Output y) {
  const auto* first = static_cast<const float*>(a.dl().data);
  const auto* second = static_cast<const float*>(b.dl().data);
  auto* sum = static_cast<float*>(y.dl().data);
  for (int64_t i = 0; i < y.dl().shape[0]; ++i) sum[i] = first[i] + second[i];
}

DLOP_LIBRARY(call_add, lib) { lib.def("add(a: f32[N], b: f32[N]) -> (y: f32[N])").compute<add>(); }
