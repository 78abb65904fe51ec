#include "xla/small_copies.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cstring>
#include <dlop/host.hpp>

namespace dlop::bridge::xla {
namespace {

// XLA has loaded the driver, and has made the device's context current.
template <typename... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  const auto function = reinterpret_cast<int (*)(Arguments...)>(driver ? dlsym(driver, name) : nullptr);
  if (function == nullptr) throw std::runtime_error(fmt::format("dlop: CUDA's driver lacks {}", name));
  if (const int status = function(arguments...); status != 0)
    throw std::runtime_error(fmt::format("dlop: {} failed with CUDA's error {}", name, status));
}

}  // namespace

void read_buffer(DLDevice device, void* stream, const void* from, void* to, size_t bytes) {
  if (device.device_type == kDLCPU) return void(std::memcpy(to, from, bytes));
  call_driver("cuMemcpyDtoHAsync_v2", to, from, bytes, stream);
  host::check(dlop_wait(device, stream));
}

void write_word(DLDevice device, void* stream, uint32_t word, void* to) {
  if (device.device_type == kDLCPU) return void(std::memcpy(to, &word, sizeof word));
  call_driver("cuMemsetD32Async", to, word, size_t{1}, stream);
}

}  // namespace dlop::bridge::xla
