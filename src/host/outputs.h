// Memory for a call's outputs, from the caller's allocator.
#pragma once

#include "host/call_layout.h"

namespace dlop::impl {

// Sets the `data` of `tensor`, which describes one part of an output. Messages call that `name`.
void allocate_part(const DlopArguments& arguments, int32_t output, DlopPart part, View& tensor,
                   std::string_view name);

// Serves DlopOpResource's `allocate_output`.
void allocate_deferred(CallLayout& layout, const DlopArguments& arguments, int32_t output, int64_t count,
                       int32_t index_bits);

}  // namespace dlop::impl
