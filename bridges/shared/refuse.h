#pragma once

#include <fmt/format.h>

#include <dlop/host.hpp>

namespace dlop::bridge {

// Throws an error that names the op, as the host's own do.
template <typename... Values>
[[noreturn]] void refuse(const DlopOp& op, fmt::format_string<Values...> reason, Values&&... values) {
  const std::string message = fmt::format(reason, std::forward<Values>(values)...);
  throw host::Error(DLOP_INVALID_ARGUMENT, fmt::format("{}: {}", op.name, message).c_str());
}

}  // namespace dlop::bridge
