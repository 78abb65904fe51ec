#include "base/error.h"

#include <fmt/format.h>

#include <new>

namespace dlop::impl {

void fail_formatted(DlopStatus status, fmt::string_view format, fmt::format_args args) {
  throw Error(status, fmt::vformat(format, args));
}

Caught caught() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return {error.status(), error.what()};
  } catch (const std::bad_alloc&) {
    return {DLOP_OUT_OF_MEMORY, "out of memory"};
  } catch (const std::exception& error) {
    return {DLOP_FAILED, error.what()};
  } catch (...) {
    return {DLOP_FAILED, "an exception of unknown type was thrown"};
  }
}

void rethrow_about(std::string_view subject) {
  const Caught error = caught();
  fail(error.status, "{}: {}", subject, error.message);
}

}  // namespace dlop::impl
