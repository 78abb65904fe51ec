// What each op makes of an element and its random number, for any device's kernel to apply.
#pragma once

#include <dlop/plugin.hpp>

template <class T>
struct Drop {
  explicit Drop(double p) : threshold(float(p)), scale(p < 1 ? dlop::Wide<T>(1 / (1 - p)) : 0) {}

  DLOP_HOST_DEVICE T operator()(T x, float uniform) const {
    const dlop::Wide<T> value = x;
    return T((uniform >= threshold ? value : 0) * scale);
  }

  static constexpr bool kNormal = false;
  float threshold;
  dlop::Wide<T> scale;
};

template <class T>
struct Uniform {
  // Drops the digits that T lacks, since rounding them could give 1.
  DLOP_HOST_DEVICE T operator()(T /*like*/, float uniform) const {
    constexpr float kSteps = std::is_same_v<T, dlop::bf16>  ? 0x1p8f
                             : std::is_same_v<T, dlop::f16> ? 0x1p11f
                                                            : 0x1p24f;
    return T(float(int(uniform * kSteps)) / kSteps);
  }

  static constexpr bool kNormal = false;
};

template <class T>
struct Normal {
  DLOP_HOST_DEVICE T operator()(T /*like*/, float normal) const { return T(normal); }

  static constexpr bool kNormal = true;
};

// In dropout.cu.
template <template <class> class Element, class... Attributes>
void generate_on_gpu(dlop::OpResource& res, dlop::Input x, dlop::Output y, Attributes... attributes);
