#pragma once

#include "onnxruntime/schema.h"

namespace dlop::bridge::ort {

// Tells ONNX Runtime the types and shapes of a node's outputs, with symbolic sizes kept symbolic. It says
// nothing that might prove false, since ONNX Runtime plans memory and folds constants by it.
// Only the node's first `limit` outputs are described.
//
// A wrong node is left for its run to refuse. But one whose outputs have no types would never run, so then
// this throws.
void infer_outputs(const OrtApi& api, const Schema& schema, size_t limit, OrtShapeInferContext& node);

}  // namespace dlop::bridge::ort
