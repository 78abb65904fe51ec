#include "host/device.h"

#include <array>
#include <atomic>

#include "base/shared_library.h"

namespace dlop::impl {
namespace {

constexpr int32_t kDeviceTypes = 64;
constinit std::array<std::atomic<Backend*>, kDeviceTypes> backends{};

Backend& open_backend(int32_t type) {
  try {
    const auto module = SharedLibrary::open_module("backend_" + device_type_name(type));
    return *module.find<decltype(dlop_backend_entry)>("dlop_backend_entry")();
  } catch (const Error& error) {
    fail(DLOP_UNSUPPORTED, "cannot use {} tensors: {}{}", device_type_name(type),
         error.status() == DLOP_LOAD_FAILED ? "dlop was built without a back end for them that loads: " : "",
         error.what());
  }
}

}  // namespace

DLDevice computing_device(DLDevice memory) {
  if (memory.device_type == kDLCPU || memory.device_type == kDLCUDAHost) return kCpu;
  if (memory.device_type == kDLCUDAManaged) return {kDLCUDA, memory.device_id};
  return memory;
}

Backend& backend_for(DLDevice device) {
  const int32_t type = device.device_type;
  if (type == kDLCPU) return cpu_backend();
  if (type <= 0 || type >= kDeviceTypes) refuse("there is no device type {}", type);
  Backend* backend = backends[type];
  if (backend == nullptr) backends[type] = backend = &open_backend(type);
  return *backend;
}

void DeviceScope::restore() noexcept {
  try {
    backend_.exchange_device(previous_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // That device was current a moment ago, so it has been lost, and its next use will say so.
  }
}

}  // namespace dlop::impl
