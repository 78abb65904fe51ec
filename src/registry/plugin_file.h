#pragma once

#include <cstdint>
#include <string>
#include <utility>

namespace dlop::impl {

// A file that is safe to hand to dlopen, which dies on a truncated one and misreports a foreign one.
struct PluginFile {
  std::string path;                   // absolute, with links resolved
  std::pair<uint64_t, uint64_t> id;   // device and inode
  std::pair<int64_t, int64_t> stamp;  // size, and time of the last write in nanoseconds
};

// Refuses anything but a whole shared library for this machine.
PluginFile examine_plugin_file(const char* path);

}  // namespace dlop::impl
