#pragma once

#include <vector>

#include "operand.h"

namespace dlop::python {

// A run on a device other than the CPU. While it lives, this thread's workspace comes from the library of
// the array `like`, so that the two share one cache of the device's memory.
class DeviceRun {
 public:
  DeviceRun(BoundCall& call, const Operand& like);
  DeviceRun(const DeviceRun&) = delete;
  DeviceRun& operator=(const DeviceRun&) = delete;
  ~DeviceRun();

  // Waits for the device's default stream, and returns the run's `error` or else that of the wait.
  DlopError* wait(DlopError* error) const;

  // For the context's DlopServices.
  static DlopStatus allocate(void* user, DLDevice device, void* stream, size_t bytes, void** memory) noexcept;
  static DlopStatus release(void* user, DLDevice device, void* stream, void* memory) noexcept;

 private:
  BoundCall& call_;
  const Operand& like_;
  DeviceRun* outer_;
  std::vector<std::pair<void*, nb::object>> loans_;
};

}  // namespace dlop::python
