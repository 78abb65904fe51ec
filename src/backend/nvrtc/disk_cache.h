// Compiled kernels on disk, beside the compiled plugins. A file appears whole, by one rename, so processes
// need no lock. A folder that cannot be used, or that others may write to, only costs the time to compile.
#pragma once

#include <optional>
#include <string>

namespace dlop::impl::nvrtc {

// `key` is all that the code depends on. A damaged file is as good as none.
std::optional<std::string> read_cached(const std::string& key);
void write_cached(const std::string& key, const std::string& code);

}  // namespace dlop::impl::nvrtc
