#include "host/context.h"

#include "base/sized.h"

namespace dlop::impl {
namespace {

constexpr int64_t kMaxThreads = 4096;

bool as_switch(int64_t value) {
  if (value != 0 && value != 1) refuse("this setting must be 0 or 1; got {}", value);
  return value == 1;
}

}  // namespace

Context::Context(const DlopServices* given) {
  if (given == nullptr) return;
  if (given->struct_size == 0) refuse("the services' struct_size must be sizeof(DlopServices); got 0");
  services_ = read_sized(given);
  if ((services_.allocate == nullptr) != (services_.release == nullptr)) {
    refuse("the services must have both allocate and release, or neither");
  }
}

void Context::set(DlopSetting setting, int64_t value) {
  switch (setting) {
    case DLOP_SETTING_THREADS:
      if (value < 0 || value > kMaxThreads)
        refuse("the number of threads must be 0 to {}; got {}", kMaxThreads, value);
      threads_ = static_cast<int>(value);
      break;
    case DLOP_SETTING_ALLOW_TF32:
      allow_tf32_ = as_switch(value);
      break;
    case DLOP_SETTING_DETERMINISTIC:
      deterministic_ = as_switch(value);
      break;
    case DLOP_SETTING_TRACE:
      trace_ = as_switch(value);
      break;
    default:
      fail(DLOP_UNSUPPORTED, "there is no setting {}", setting);
  }
}

void Context::set_random_state(uint64_t seed, uint64_t offset) {
  if (offset % 4 != 0) refuse("the generator's offset must be a multiple of 4; got {}", offset);
  seed_ = seed;
  offset_ = offset;
}

}  // namespace dlop::impl
