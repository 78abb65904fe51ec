#pragma once

#include "onnxruntime/api.h"

namespace dlop::bridge::ort {

// Copies memory on a node's device, in the order of a run's stream.
class Copier {
 public:
  Copier(const OrtApi& api, const OrtKernelInfo& node, const OrtMemoryInfo& memory, DLDeviceType platform);

  // Any number of threads may call this at once.
  void copy(OrtKernelContext& run, void* from, void* to, size_t bytes) const;

 private:
  const OrtApi& api_;
  const OrtMemoryInfo& memory_;
  Owned<OrtOp> identity_;  // the provider's own kernel; null on the CPU
};

}  // namespace dlop::bridge::ort
