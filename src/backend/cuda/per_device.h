#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "backend/cuda/status.h"

namespace dlop::impl::cuda {

// One T for each device, made at first use. As a global it is never destroyed, since CUDA may be gone by
// then.
template <typename T>
class PerDevice {
 public:
  // `make` runs with the device current, and may do what a capture forbids.
  template <typename Make>
  T& get(int32_t device_id, Make make) {
    if (device_id < 0 || device_id >= kMost)
      fail(DLOP_UNSUPPORTED, "dlop serves cuda:0 to cuda:{}", kMost - 1);
    T* value = values_[device_id].load(std::memory_order_acquire);
    if (value != nullptr) return *value;
    const std::scoped_lock lock(making_);
    if (values_[device_id] == nullptr) {
      const RelaxedCapture relaxed;
      values_[device_id] = new T(make());
    }
    return *values_[device_id];
  }

 private:
  static constexpr int32_t kMost = 128;
  std::mutex making_;
  std::array<std::atomic<T*>, kMost> values_{};
};

}  // namespace dlop::impl::cuda
