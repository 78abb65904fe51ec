// Loops as an author would write them with the vector layer.
#include <dlop/simd.hpp>

namespace {

void squares(dlop::Input x, dlop::Output y) {
  dlop::dispatch<float, dlop::bf16>(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    *y.data<T>() = dlop::simd::reduce_sum(x.as<T, 1>(), [](auto v) { return v * v; });
  });
}

void exponential(dlop::Input x, dlop::Output y) {
  dlop::dispatch<float, dlop::bf16>(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    dlop::simd::map(y.as<T, 1>(), x.as<T, 1>(), [](auto v) { return exp(v); });
  });
}

void square_in_place(dlop::Mutable x) {
  dlop::simd::map(x.as<float, 1>(), x.as<float, 1>(), [](auto v) { return v * v; });
}

}  // namespace

DLOP_LIBRARY(loops, lib) {
  lib.def("squares(x: T[N]) -> (y: T[]) where T: f32 | bf16").compute<squares>();
  lib.def("exp(x: T[...]) -> (y: T[...]) where T: f32 | bf16").compute<exponential>();
  lib.def("square_(x: mut f32[N]) -> ()").compute<square_in_place>();
}
