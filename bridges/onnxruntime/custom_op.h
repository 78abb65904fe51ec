#pragma once

#include "onnxruntime/schema.h"

namespace dlop::bridge::ort {

// A type of node, as ONNX Runtime's schema and kernel for one provider.
struct CustomOp : OrtCustomOp {
  CustomOp(const OrtApi& api, Schema described, DLDeviceType platform, bool checks_output_index);

  const OrtApi& api;
  const Schema schema;
  const DLDeviceType platform;
  // How many outputs inference may describe, and whether the schema makes a node list them all for that.
  size_t inferable = SIZE_MAX;
  bool requires_last_output = false;
};

}  // namespace dlop::bridge::ort
