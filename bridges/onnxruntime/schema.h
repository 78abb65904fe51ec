// How an op's tensors lie among a node's inputs and outputs.
#pragma once

#include <string>
#include <vector>

#include "onnxruntime/api.h"

namespace dlop::bridge::ort {

inline constexpr size_t kNowhere = SIZE_MAX;

// A node's inputs, or its outputs. ONNX lets only the last formal parameter be variadic, so that one is the
// "tail": the first list and all that follows it.
struct Side {
  Side() = default;
  explicit Side(std::vector<const DlopParam*> all);

  bool has_tail() const { return singles < params.size(); }
  size_t num_formals() const { return singles + (has_tail() ? 1 : 0); }
  // Whether the tensor at `index` is in a tail whose dtypes may differ.
  bool is_mixed_at(size_t index) const { return index >= singles && !homogeneous; }
  // The one dtype that the tensor at `index` can have, if ONNX Runtime can be told so.
  ONNXTensorElementDataType fixed_type(size_t index) const;

  std::vector<const DlopParam*> params;
  size_t singles = 0;  // how many come before the tail
  bool homogeneous = true;
};

// A type of node. An op has the type `op`, and if it has numbers also `op.changing`, which takes those as its
// first inputs. Only inputs at fixed indices can be kept on the CPU, so they cannot follow a list.
struct Schema {
  Schema(const DlopOp& first_form, bool changing);

  // For each of a call's tensors, its index among the node's `count` inputs, or kNowhere. ONNX Runtime
  // refuses the empty name in a tail, so there the inputs that `none` names have no place.
  std::vector<size_t> input_indices(size_t count, const std::vector<std::string>& none) const;

  const DlopOp& op;  // its dense form, if it has one
  std::string name;
  std::vector<const DlopAttrParam*> numbers;
  Side inputs;
  Side results;  // the outputs that are not `saved`, and then the `mut` inputs
};

// The positions of the `mut` tensors among a call's `count`.
std::vector<size_t> written_positions(const DlopOp& op, size_t count);

}  // namespace dlop::bridge::ort
