// For a plugin's .cu files: cuRAND's distributions, under a call's key. It needs no library to link.
#ifndef DLOP_PLUGIN_CURAND_HPP_
#define DLOP_PLUGIN_CURAND_HPP_

#include <curand_kernel.h>
#include <dlop/plugin/philox.h>

namespace dlop {

// A generator for one element: subsequence 2^63 + key.first + element, which no draw of philox.h reaches.
// It has four 32-bit numbers for each draw that the op declares, and those after them are a later call's.
//
// QUALIFIERS is cuRAND's own, so this runs wherever cuRAND's functions have been made to.
QUALIFIERS curandStatePhilox4_32_10_t curand_state(DlopRandomKey key, int64_t element) {
  key = dlop_random_resolve(key);
  curandStatePhilox4_32_10_t state;
  curand_init(key.seed, (key.first + static_cast<uint64_t>(element)) | uint64_t{1} << 63, key.offset, &state);
  return state;
}

}  // namespace dlop

#endif  // DLOP_PLUGIN_CURAND_HPP_
