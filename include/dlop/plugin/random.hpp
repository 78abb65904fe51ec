// A call's random numbers. philox.h says what they are, and how many draws each kind takes.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_RANDOM_HPP_
#define DLOP_PLUGIN_RANDOM_HPP_

#include <dlop/plugin/philox.h>

#include <dlop/plugin/half.hpp>

namespace dlop {

// Copy it to any thread, or to a kernel on the call's device.
struct RandomKey : DlopRandomKey {
  DLOP_HOST_DEVICE RandomKey(const DlopRandomKey& key) : DlopRandomKey(key) {}

  DLOP_HOST_DEVICE uint32_t bits(int64_t element, uint32_t draw = 0) const {
    return dlop_random_bits(*this, element, draw);
  }
  DLOP_HOST_DEVICE float uniform(int64_t element, uint32_t draw = 0) const {
    return dlop_random_uniform(*this, element, draw);
  }
  DLOP_HOST_DEVICE float normal(int64_t element, uint32_t draw = 0) const {
    return dlop_random_normal(*this, element, draw);
  }

  // The fast forms for the CPU. Each writes the values of `count` elements, starting with element `begin`.
  void fill_bits(int64_t begin, int64_t count, uint32_t* to, uint32_t draw = 0) const {
    dlop_random_fill_bits(*this, begin, count, draw, to);
  }
  void fill_uniform(int64_t begin, int64_t count, float* to, uint32_t draw = 0) const {
    dlop_random_fill_uniform(*this, begin, count, draw, to);
  }
  void fill_normal(int64_t begin, int64_t count, float* to, uint32_t draw = 0) const {
    dlop_random_fill_normal(*this, begin, count, draw, to);
  }
};

}  // namespace dlop

#endif  // DLOP_PLUGIN_RANDOM_HPP_
