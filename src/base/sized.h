#pragma once

#include <cstddef>
#include <cstring>

namespace dlop::impl {

// Copies a size-prefixed struct that was filled in against any version of its header. Fields that it
// lacks are zero, and fields that this build does not know are dropped.
template <typename Struct>
Struct read_sized(const Struct* given) {
  Struct copy{};
  if (given->struct_size >= sizeof copy) [[likely]] {
    std::memcpy(&copy, given, sizeof copy);
  } else {
    std::memcpy(&copy, given, given->struct_size);
  }
  copy.struct_size = sizeof copy;
  return copy;
}

}  // namespace dlop::impl
