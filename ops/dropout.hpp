// What dropout makes of one element, on every device.
#pragma once

#include <cmath>
#include <dlop/plugin.hpp>

namespace standard {

template <class T>
class Dropout {
  using W = dlop::Wide<T>;

 public:
  explicit Dropout(double p)
      : least_kept_(static_cast<int32_t>(std::ceil(p * 0x1p24))), scale_(p < 1 ? W(1 / (1 - p)) : 0) {}

  // An element is kept if its uniform number, which is the top 24 of its bits, reaches p.
  DLOP_HOST_DEVICE T operator()(T x, uint32_t bits) const {
    const W scaled = W(x) * scale_;
    return T(static_cast<int32_t>(bits >> 8) >= least_kept_ ? scaled : 0);
  }

 private:
  int32_t least_kept_;
  W scale_;
};

}  // namespace standard
