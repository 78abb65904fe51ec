#include "device_run.h"

#include <utility>

namespace dlop::python {
namespace {

// All calls from Python share one context, for its generator, so its services learn the call this way.
thread_local DeviceRun* current = nullptr;

}  // namespace

DeviceRun::DeviceRun(BoundCall& call, const Operand& like)
    : call_(call), like_(like), outer_(std::exchange(current, this)) {}

DeviceRun::~DeviceRun() { current = outer_; }

DlopError* DeviceRun::wait(DlopError* error) const {
  PyThreadState* thread = PyEval_SaveThread();
  DlopError* failure = dlop_wait(like_.tensor.dl.device, nullptr);
  take_gil(thread);
  if (error == nullptr) return failure;
  dlop_error_free(failure);
  return error;
}

DlopStatus DeviceRun::allocate(void* /*user*/, DLDevice device, void* /*stream*/, size_t bytes,
                               void** memory) noexcept {
  if (device.device_type == kDLCPU || current == nullptr) return DLOP_UNSUPPORTED;
  DeviceRun& run = *current;
  const BoundCall::Callback gil(run.call_);
  try {
    const nb::handle like = run.like_.values().array;
    if (!run.like_.kind->lends_workspace(like)) return DLOP_UNSUPPORTED;
    auto size = static_cast<int64_t>(bytes);
    DLTensor tensor{.device = device, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size};
    nb::object array = run.like_.kind->allocate(tensor, like);
    *memory = static_cast<char*>(tensor.data) + tensor.byte_offset;
    run.loans_.emplace_back(*memory, std::move(array));
    return DLOP_OK;
  } catch (const std::exception&) {
    return DLOP_OUT_OF_MEMORY;
  }
}

DlopStatus DeviceRun::release(void* /*user*/, DLDevice /*device*/, void* /*stream*/, void* memory) noexcept {
  DeviceRun& run = *current;
  const BoundCall::Callback gil(run.call_);
  std::erase_if(run.loans_, [=](const auto& loan) { return loan.first == memory; });
  return DLOP_OK;
}

}  // namespace dlop::python
