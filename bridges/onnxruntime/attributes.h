// A node's attributes, which ONNX Runtime shows through one API in shape inference and another afterwards.
#pragma once

#include <optional>

#include "onnxruntime/api.h"
#include "shared/attribute_list.h"

namespace dlop::bridge::ort {

struct Attributes {
  AttributeList values;
  std::vector<std::string> none;  // the names in `dlop.none`: optional inputs and attributes that are None
};

Attributes read_attributes(const OrtApi& api, const OrtKernelInfo& node, const DlopOp& op);
Attributes read_attributes(const OrtApi& api, const OrtShapeInferContext& node, const DlopOp& op);

// Adds an attribute whose value is an input of the node, on the CPU.
void add_input(const OrtApi& api, AttributeList& list, const DlopOp& op, const DlopAttrParam& param,
               const OrtValue& input);

// The attribute `dlop.absent`: the outputs that are named only because PyTorch's exporter names them all.
std::vector<int64_t> read_absent(const OrtApi& api, const OrtKernelInfo& node);

// A random op's attribute `key`: a seed, or a seed and an offset.
std::optional<DlopRandomKey> read_key(const OrtApi& api, const OrtKernelInfo& node, const DlopOp& op);

}  // namespace dlop::bridge::ort
