// What tests set and count in the stand-ins for cuBLASLt and cuDNN.
#pragma once

#include <cstdint>

namespace simulated {

// An old GPU has no 8-bit products, no epilogues, and no 16-bit convolutions.
inline bool is_old = false;

inline int64_t plans_made = 0;
inline int64_t activations_fused = 0;  // in products on the caller's stream
inline int64_t products_aside = 0;     // on a stream of dlop's own

}  // namespace simulated
