// What each op makes of one element's random number, for any device's kernel to apply.
#pragma once

#include <dlop/plugin.hpp>

template <class T>
struct Drop {
  Drop(const T* input, double p)
      : x(input), threshold(float(p)), scale(p < 1 ? dlop::Wide<T>(1 / (1 - p)) : 0) {}

  DLOP_HOST_DEVICE T operator()(int64_t i, float uniform) const {
    const dlop::Wide<T> value = x[i];
    return T((uniform >= threshold ? value : 0) * scale);
  }

  const T* x;
  float threshold;
  dlop::Wide<T> scale;
};

template <class T>
struct Uniform {
  // Drops the digits that T lacks, since rounding them could give 1.
  DLOP_HOST_DEVICE T operator()(int64_t, float uniform) const {
    constexpr float kSteps = std::is_same_v<T, dlop::bf16>  ? 0x1p8f
                             : std::is_same_v<T, dlop::f16> ? 0x1p11f
                                                            : 0x1p24f;
    return T(float(int(uniform * kSteps)) / kSteps);
  }
};

template <class T>
struct Normal {
  DLOP_HOST_DEVICE T operator()(int64_t, float normal) const { return T(normal); }
};
