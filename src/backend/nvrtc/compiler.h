#pragma once

#include <string>

namespace dlop::impl::nvrtc {

// Code for a GPU of a compute capability such as 90, from the disk cache if it is there: a cubin, or PTX if
// the GPU is newer than NVRTC. It needs no driver.
std::string compile(const std::string& source, int capability);

}  // namespace dlop::impl::nvrtc
