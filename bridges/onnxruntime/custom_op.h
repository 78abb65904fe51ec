#pragma once

#include <vector>

#include "onnxruntime/api.h"

namespace dlop::bridge::ort {

// An op as ONNX Runtime's schema and kernel for one provider.
struct CustomOp : OrtCustomOp {
  CustomOp(const OrtApi& api, const DlopOp& op, DLDeviceType platform, bool checks_output_index);

  const OrtApi& api;
  const DlopOp& op;  // its dense form, if it has one
  const DLDeviceType platform;
  std::vector<const DlopParam*> outputs;  // those that are not `saved`
  // How many outputs inference may describe, and whether the schema makes a node list them all for that.
  size_t inferable = SIZE_MAX;
  bool requires_last_output = false;
};

}  // namespace dlop::bridge::ort
