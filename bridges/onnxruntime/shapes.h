#pragma once

#include "onnxruntime/api.h"

namespace dlop::bridge::ort {

// Tells ONNX Runtime the types and shapes of a node's outputs, with symbolic sizes kept symbolic. It says
// nothing that might prove false, since ONNX Runtime plans memory and folds constants by it.
void infer_outputs(const OrtApi& api, const DlopOp& op, OrtShapeInferContext& node);

}  // namespace dlop::bridge::ort
