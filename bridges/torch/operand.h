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
  DlopTensor* view(bool written);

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

// A tensor for the device, dtype, shape and any strides in `request`, whose `data` it sets. Null if memory is
// short.
Tensor allocate(DLTensor& request);

// The random key that a dense i64[2] holds. On a device the kernel reads it, so that nothing waits and a
// captured graph gets new numbers.
inline DlopRandomKey key_in(const DLTensor& key, uint64_t first) {
  const auto* words = static_cast<const uint64_t*>(key.data);
  if (key.device.device_type != kDLCPU) return {.first = first, .on_device = words};
  return {.seed = words[0], .offset = words[1] / 4 * 4, .first = first};
}

// The memory of one output, by DlopPart.
using OutputParts = std::array<Tensor, 4>;

// Makes a tensor of what was allocated for `output`. With nothing allocated it is a view, and is copied.
Tensor assemble(const DlopTensor& output, OutputParts& parts);

}  // namespace dlop::torch
