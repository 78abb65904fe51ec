// The stand-ins for NVIDIA's libraries are linked into the simulated device.
#pragma once

#define DLOP_IMPORT(name) using ::name

namespace dlop::impl::cuda {

inline void open_imports() {}

}  // namespace dlop::impl::cuda
