// Checks on a caller's arguments that come before any comparison with a signature's shapes.
#pragma once

#include <string_view>
#include <vector>

#include "registry/op.h"

namespace dlop::impl {

// Entry `position` of a caller's list, or null past its end.
inline const DlopTensor* tensor_at(const DlopTensor* const* tensors, int32_t count, int position) {
  return position < count ? tensors[position] : nullptr;
}

// Refuses a struct that is too short, or whose lists cannot be read.
void check_arguments(const DlopArguments& arguments);
// Refuses a tensor with a malformed description. Messages call it `name`.
void check_tensor(const DlopTensor& tensor, std::string_view name);
// Checks the arguments' inputs one by one, and lists their shapes, with an entry for each param.
void read_input_shapes(const Op& op, const DlopArguments& arguments, std::vector<DlopShape>& shapes);
// The form of `op` for the formats of these inputs, which have been checked.
const Op& form_for(const Op& op, const DlopArguments& arguments);

}  // namespace dlop::impl
