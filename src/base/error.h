#pragma once

#include <fmt/base.h>
#include <lib_api.h>

#include <stdexcept>
#include <string>

namespace dlop::impl {

// The one exception of the host and its modules. It never crosses a C boundary.
class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  Error(DlopStatus status, const std::string& message) : std::runtime_error(message), status_(status) {}
  DlopStatus status() const { return status_; }

 private:
  DlopStatus status_;
};

[[noreturn, gnu::cold]] void fail_formatted(DlopStatus status, fmt::string_view format,
                                            fmt::format_args args);

template <typename... Args>
[[noreturn]] void fail(DlopStatus status, fmt::format_string<Args...> format, Args&&... args) {
  fail_formatted(status, format.get(), fmt::make_format_args(args...));
}

// Fails because of what the caller passed.
template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  fail_formatted(DLOP_INVALID_ARGUMENT, format.get(), fmt::make_format_args(args...));
}

// The exception being handled, as a status and a message that lasts as long as the handler.
struct Caught {
  DlopStatus status;
  const char* message;
};
Caught caught() noexcept;

// Throws the exception being handled again, with "`subject`: " before its message.
[[noreturn]] void rethrow_about(std::string_view subject);

}  // namespace dlop::impl
