#pragma once

#include <optional>

#include "shim.h"

namespace dlop::torch {

struct HelperSettings {
  bool allow_tf32;
  bool deterministic;

  bool operator==(const HelperSettings&) const = default;
};

// Asks PyTorch for its CUDA settings for matrix products, or for convolutions. It takes the GIL.
extern HelperSettings (*read_helper_settings)(bool convolution);

// A context whose memory and threads are PyTorch's, and whose gemm and conv follow PyTorch's settings.
// It serves one call at a time.
class Services {
 public:
  Services();
  Services(const Services&) = delete;
  Services& operator=(const Services&) = delete;

  const host::Context& context() const { return context_; }
  void begin_call();

 private:
  static DlopStatus allocate(void* self, DLDevice device, void* stream, size_t bytes, void** memory);
  static DlopStatus release(void* self, DLDevice device, void* stream, void* memory);
  static DlopStatus parallel_for(void* self, int64_t count, int64_t grain, DlopRangeBody body, void* context);
  template <typename Request>
  static DlopStatus apply_settings(void* self, DlopOpResource* resource, const Request* request);

  std::vector<std::pair<void*, Tensor>> loans_;
  uint32_t threads_ = 0;
  HelperSettings settings_{};
  std::optional<bool> set_for_convolution_;  // which settings this call has read, if any
  DlopServices table_;
  host::Context context_;
};

}  // namespace dlop::torch
