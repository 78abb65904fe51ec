#pragma once

#include "backend/backend.h"

namespace dlop::impl {

inline constexpr DLDevice kCpu{kDLCPU, 0};

// The device whose kernels run on such memory: pinned memory is the CPU's, and managed memory CUDA's.
DLDevice computing_device(DLDevice memory);

// Opens the back end's module at first use.
Backend& backend_for(DLDevice device);

// Makes a device current while it lives.
class DeviceScope {
 public:
  DeviceScope(Backend& backend, DLDevice device)
      : backend_(backend),
        own_(device.device_id),
        previous_(device.device_type == kDLCPU ? own_ : backend.exchange_device(own_)) {}
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (previous_ != own_) restore();
  }

 private:
  void restore() noexcept;

  Backend& backend_;
  int32_t own_;
  int32_t previous_;
};

}  // namespace dlop::impl
