// Each op dies in another way. A comment marks each line that its report must name.
#include <cstdlib>
#include <dlop/simd.hpp>

using dlop::Input, dlop::OptionalInput, dlop::Output;

static float first_of(const float* values) {
  return *values;  // first_of
}

void null(dlop::OpResource& res, Input x, OptionalInput bias, Output y) {
  const float* const shift = bias ? bias->data<float>() : nullptr;
  float* const out = y.data<float>();
  const auto body = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) out[i] = first_of(shift + i);  // body
  };
  res.parallel_for(x.numel(), 1, body);  // null
}

void strays(Input x, Output y) {
  const dlop::Row<const float> shifted(x.data<float>() + 1, x.numel());
  dlop::simd::map(y.as<float, 1>(), shifted, [](const auto& v) { return v + 1; });  // strays
}

void aborts(Input /*x*/, Output /*y*/) {
  std::abort();  // aborts
}

void exits(Input /*x*/, Output /*y*/) {
  std::exit(3);  // exits
}

[[gnu::noinline]] float deeper(volatile float* above, int64_t depth) {
  volatile float here = *above;
  return depth < 0 ? here : deeper(&here, depth + 1) + here;  // deeper
}

void recurses(Input x, Output /*y*/) {
  volatile float start = 0;
  start = deeper(&start, x.numel());
}

DLOP_LIBRARY(places, lib) {
  lib.def("null(x: f32[N], bias: f32[N]?) -> (y: f32[N])").compute<null>();
  lib.def("strays(x: f32[N]) -> (y: f32[N])").compute<strays>();
  lib.def("aborts(x: f32[N]) -> (y: f32[N])").compute<aborts>();
  lib.def("exits(x: f32[N]) -> (y: f32[N])").compute<exits>();
  lib.def("recurses(x: f32[N]) -> (y: f32[N])").compute<recurses>();
}
