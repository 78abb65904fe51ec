#pragma once

#include <vector>

#include "onnxruntime/api.h"

namespace dlop::bridge::ort {

// An op as ONNX Runtime's schema and kernel for one provider.
struct CustomOp : OrtCustomOp {
  CustomOp(const OrtApi& api, const DlopOp& op, DLDeviceType platform);

  const OrtApi& api;
  const DlopOp& op;  // its dense form, if it has one
  const DLDeviceType platform;
  std::vector<const DlopParam*> outputs;  // those that are not `saved`
};

}  // namespace dlop::bridge::ort
