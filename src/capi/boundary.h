// What the functions of host.h share: the types behind its handles, and the turning of exceptions into
// errors.
#pragma once

#include <dlop/host.h>

#include <memory>
#include <string>

#include "base/error.h"
#include "host/context.h"

struct DlopError {
  DlopStatus status;
  std::string message;
};

struct DlopContext {
  std::shared_ptr<dlop::impl::Context> shared;
};

namespace dlop::impl {

// The exception being handled, with "`subject`: " before its message unless that is null.
DlopError* make_error(const char* subject) noexcept;

template <typename Body>
[[gnu::always_inline]] inline DlopError* guarded(Body body, const char* subject = nullptr) noexcept {
  try {
    body();
    return nullptr;
  } catch (...) {
    return make_error(subject);
  }
}

template <typename Pointee>
Pointee& required(Pointee* pointer, const char* name) {
  if (pointer == nullptr) [[unlikely]]
    refuse("'{}' must not be null", name);
  return *pointer;
}

}  // namespace dlop::impl
