#pragma once

#include "onnxruntime/api.h"

namespace dlop::bridge::ort {

// Tells ONNX Runtime the types and shapes of a node's outputs, with symbolic sizes kept symbolic. It says
// nothing that might prove false, since ONNX Runtime plans memory and folds constants by it.
// Only the node's first `limit` outputs are described.
void infer_outputs(const OrtApi& api, const DlopOp& op, size_t limit, OrtShapeInferContext& node);

}  // namespace dlop::bridge::ort
