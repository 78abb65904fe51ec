#include "base/failure.h"

#include <utility>

namespace dlop::impl {

DlopStatus Failure::record(DlopStatus status, const char* message) noexcept {
  const std::scoped_lock lock(mutex_);
  status_ = status == DLOP_OK ? DLOP_FAILED : status;
  try {
    message_ = message == nullptr ? "" : message;
  } catch (const std::bad_alloc&) {
    message_.clear();
    status_ = DLOP_OUT_OF_MEMORY;
  }
  return status_;
}

void Failure::raise(DlopStatus status, std::string_view who) {
  const DlopStatus known = status > DLOP_OK && status <= DLOP_LOAD_FAILED ? status : DLOP_FAILED;
  if (std::exchange(status_, DLOP_OK) != DLOP_OK && !message_.empty()) throw Error(known, message_);
  if (status == DLOP_OUT_OF_MEMORY) fail(known, "{} ran out of memory", who);
  fail(known, "{} failed with status {}, and gave no reason", who, status);
}

}  // namespace dlop::impl
