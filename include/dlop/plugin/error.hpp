// How a plugin fails: by exception inside, and by status across the ABI.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_ERROR_HPP_
#define DLOP_PLUGIN_ERROR_HPP_

#include <lib_api.h>

#include <cstdarg>
#include <cstdio>
#include <exception>
#include <new>

namespace dlop {
namespace detail {

inline constexpr size_t kMessageBytes = 1024;

}  // namespace detail

class Error : public std::exception {
 public:
  // An empty message means that the host has recorded one already. A long one is cut short.
  Error(DlopStatus status, const char* message) : status_(status == DLOP_OK ? DLOP_FAILED : status) {
    std::snprintf(message_, sizeof message_, "%s", message);
  }
  DlopStatus status() const { return status_; }
  const char* what() const noexcept override { return message_; }

 private:
  DlopStatus status_;
  char message_[detail::kMessageBytes];
};

// Fails the call with a message in printf's style. The host adds the op's name.
[[noreturn]] __attribute__((cold, noinline, format(printf, 2, 3))) inline void fail(DlopStatus status,
                                                                                    const char* format, ...) {
  char message[detail::kMessageBytes];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw Error(status, message);
}

// Passes on the failure of one of the host's functions.
inline void check(DlopStatus status) {
  if (status != DLOP_OK) fail(status, "%s", "");
}

namespace detail {

// The exception being handled. Its message lasts as long as the caller's handler.
__attribute__((cold)) inline DlopStatus current_failure(const char** message) {
  try {
    throw;
  } catch (const Error& error) {
    *message = error.what();
    return error.status();
  } catch (const std::bad_alloc&) {
    *message = "out of memory";
    return DLOP_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    *message = *error.what() ? error.what() : "threw an exception with no message";
  } catch (...) {
    *message = "threw something that is not a std::exception";
  }
  return DLOP_FAILED;
}

// Gives the exception being handled to a resource, an inference or a registrar.
template <class Host>
__attribute__((cold, noinline)) DlopStatus report(Host* host) {
  const char* message = nullptr;
  const DlopStatus status = current_failure(&message);
  return *message ? host->fail(host, status, message) : status;
}

}  // namespace detail
}  // namespace dlop

#endif  // DLOP_PLUGIN_ERROR_HPP_
