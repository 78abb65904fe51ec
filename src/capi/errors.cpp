#include "capi/boundary.h"

namespace {

// For when there is no memory to say more. Its message fits in the string itself.
DlopError out_of_memory{DLOP_OUT_OF_MEMORY, "out of memory"};

}  // namespace

DlopError* dlop::impl::make_error(const char* subject) noexcept {
  const Caught error = caught();
  try {
    std::string message = subject == nullptr ? error.message : subject + std::string(": ") + error.message;
    return new DlopError{error.status, std::move(message)};
  } catch (const std::bad_alloc&) {
    return &out_of_memory;
  }
}

DlopStatus dlop_error_status(const DlopError* error) { return error == nullptr ? DLOP_OK : error->status; }

const char* dlop_error_message(const DlopError* error) {
  return error == nullptr ? "" : error->message.c_str();
}

void dlop_error_free(DlopError* error) {
  if (error != &out_of_memory) delete error;
}
