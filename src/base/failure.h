#pragma once

#include <mutex>
#include <string>
#include <string_view>

#include "base/error.h"

namespace dlop::impl {

// Carries an error's message across a plugin's code, which passes on only the status.
class Failure {
 public:
  // Keeps the message in place of any earlier one, and returns a status that is not DLOP_OK. It may be
  // called from several threads at once.
  DlopStatus record(DlopStatus status, const char* message) noexcept;

  // Runs `body` on a plugin's behalf, and records what it throws.
  template <typename Body>
  DlopStatus guard(Body body) noexcept {
    try {
      body();
      return DLOP_OK;
    } catch (...) {
      const Caught error = caught();
      return record(error.status, error.message);
    }
  }

  // DLOP_OK if nothing has been recorded.
  DlopStatus status() const { return status_; }
  void clear() { status_ = DLOP_OK; }

  // Throws the recorded message with `status`, or failing that, says that `who` returned it.
  [[noreturn]] void raise(DlopStatus status, std::string_view who);

 private:
  DlopStatus status_ = DLOP_OK;
  std::mutex mutex_;
  std::string message_;
};

}  // namespace dlop::impl
