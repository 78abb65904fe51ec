#pragma once

#include <lib_api.h>

#include <span>
#include <string_view>
#include <vector>

namespace dlop::impl {

// The data of each extension with this name and version, in the op's order. Any may be null.
template <typename Data>
std::vector<const Data*> find_extensions(std::span<const DlopExtension> extensions, std::string_view name,
                                         uint32_t version) {
  std::vector<const Data*> found;
  for (const DlopExtension& each : extensions) {
    if (each.name == name && each.version == version) found.push_back(static_cast<const Data*>(each.data));
  }
  return found;
}

}  // namespace dlop::impl
