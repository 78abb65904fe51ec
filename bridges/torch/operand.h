// PyTorch's tensors as the host takes them, and the host's results as PyTorch's tensors.
#pragma once

#include <array>

#include "shim.h"

namespace dlop::torch {

// An input. Its errors start at the verb, as in "must be dense".
class Operand {
 public:
  explicit Operand(Tensor tensor) : tensor_(std::move(tensor)) {}

  Handle handle() const { return tensor_.get(); }  // null for an absent input
  // The result lasts until this object moves.
  const DlopTensor* view(bool written);

 private:
  struct SparseParts {
    std::array<Tensor, 3> tensors;
    std::array<DLTensor, 3> views;
  };

  const DLTensor* view_part(int index, const char* accessor, bool written);

  Tensor tensor_;
  std::unique_ptr<SparseParts> parts_;
  DlopTensor view_;
};

// A dense tensor for the device, dtype and shape in `request`, whose `data` it sets. Null if memory is short.
Tensor allocate(DLTensor& request);

// The memory of one output, by DlopPart.
using OutputParts = std::array<Tensor, 4>;

// Makes a tensor of what was allocated for `output`. With nothing allocated it is a view, and is copied.
Tensor assemble(const DlopTensor& output, OutputParts& parts);

}  // namespace dlop::torch
