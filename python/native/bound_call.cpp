#include "bound_call.h"

#include <unistd.h>

#include <ctime>

#include "device_run.h"

namespace dlop::python {
namespace {

constexpr int64_t kShortNanoseconds = 10'000;

int64_t now(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

}  // namespace

DlopContext* context() {
  static DlopContext* const shared = [] {
    DlopContext* made = nullptr;
    const DlopServices services{
        .struct_size = sizeof services, .allocate = DeviceRun::allocate, .release = DeviceRun::release};
    check(dlop_context_create(&services, &made));
    return made;
  }();
  return shared;
}

void take_gil(PyThreadState* thread) noexcept {
  try {
    PyEval_RestoreThread(thread);
  } catch (...) {
    // Python is ending, and unwinds a daemon thread that asks for the GIL. The destructors up the stack
    // need the GIL, so wait here for the process to end.
    for (;;) pause();
  }
}

void BoundCall::bind(const DlopOp& op, std::span<const DlopAttr> attrs) {
  const auto count = static_cast<int32_t>(attrs.size());
  if (call_ == nullptr) {
    DlopBoundCall* made = nullptr;
    check(dlop_bind(context(), &op, attrs.data(), count, &made));
    call_.reset(made);
  } else if (count > 0) {
    check(dlop_rebind(get(), attrs.data(), count));
  }
}

DlopError* BoundCall::run(const DlopArguments& arguments, const DlopArguments* gradients,
                          uint64_t fingerprint) {
  const auto work = [&] {
    return gradients == nullptr ? dlop_run(get(), &arguments)
                                : dlop_run_backward(get(), &arguments, gradients);
  };
  // The coarse clock ticks every few milliseconds, and costs a few nanoseconds to read.
  if (fingerprint == short_fingerprint_ && now(CLOCK_MONOTONIC_COARSE) == short_tick_) return work();

  nanoseconds_run_ = 0;
  release_gil();
  DlopError* error = work();
  retake_gil();
  short_fingerprint_ = fingerprint;
  short_tick_ = error == nullptr && nanoseconds_run_ < kShortNanoseconds ? now(CLOCK_MONOTONIC_COARSE) : -1;
  return error;
}

void BoundCall::release_gil() {
  thread_ = PyEval_SaveThread();
  released_at_ = now(CLOCK_MONOTONIC);
}

void BoundCall::retake_gil() {
  nanoseconds_run_ += now(CLOCK_MONOTONIC) - released_at_;
  take_gil(std::exchange(thread_, nullptr));
}

BoundCall::Callback::Callback(BoundCall& call) : call_(call), released_(call.thread_ != nullptr) {
  if (released_) call_.retake_gil();
}

BoundCall::Callback::~Callback() {
  if (released_) call_.release_gil();
}

}  // namespace dlop::python
