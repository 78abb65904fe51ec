// Each element's first four numbers from its cuRAND state. cuRAND's functions are built for the CPU too.
#define QUALIFIERS static __forceinline__ __host__ __device__

#include <dlop/plugin/cuda.hpp>
#include <dlop/plugin/curand.hpp>

void draw(dlop::OpResource& res, dlop::Input like, dlop::Output bits, dlop::Output normal) {
  const DlopRandomKey key = res.random();
  auto* words = bits.data<uint32_t>();
  auto* normals = normal.data<float>();
  const auto body = [=] __host__ __device__(int64_t i) {
    curandStatePhilox4_32_10_t state = dlop::curand_state(key, i);
    for (int j = 0; j < 4; ++j) words[4 * i + j] = curand(&state);
    normals[i] = curand_normal(&state);
  };
  if (res.device().device_type == kDLCUDA) return dlop::launch(res, like.numel(), body);
  for (int64_t i = 0; i < like.numel(); ++i) body(i);
}

DLOP_LIBRARY(curand_states, lib) {
  lib.def("draw(like: f32[N]) -> (bits: u32[N, 4], normal: f32[N])")
      .compute<draw>(dlop::built_devices)
      .draws(2);
}
