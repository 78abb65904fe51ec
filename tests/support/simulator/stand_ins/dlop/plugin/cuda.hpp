// Stands in for the header of this name, so that a plugin's .cu files compile as C++ and run on the simulated
// device. Include it first.
#pragma once

#include <dlfcn.h>
#include <dlpack/dlpack.h>

#include <functional>

#define kDLCUDA kDLExtDev
#define DLOP_WITH_CUDA
#define __device__  // NOLINT(bugprone-reserved-identifier)

#include <dlop/plugin.hpp>

namespace simulated {

inline void launch(void* stream, const std::function<void()>& task) {
  using Launch = void(void*, const std::function<void()>*);
  reinterpret_cast<Launch*>(dlsym(RTLD_DEFAULT, "simulated_launch"))(stream, &task);
}

}  // namespace simulated

namespace dlop {

inline void* cuda_stream(const OpResource& res) { return res.stream(); }
inline void check_cuda(int /*status*/) {}
inline void check_launch(const OpResource& /*res*/) {}

// Threads run last to first, so a kernel that counts on an order fails.
template <class Body>
void launch(const OpResource& res, int64_t count, const Body& body) {
  simulated::launch(res.stream(), [count, body] {
    for (int64_t i = count - 1; i >= 0; --i) body(i);
  });
}

}  // namespace dlop
