#include "xla/services.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <new>
#include <stdexcept>

#include "shared/ranges.h"

namespace dlop::bridge::xla {
namespace {

// XLA refuses to align memory to more than the first, and a kernel counts on the second.
constexpr size_t kXlaAlignment = 16;
constexpr size_t kAlignment = 64;

// XLA may start a task late, or only once the call is over. So the caller takes ranges too, waits only for
// those that others have taken, and shares this with the tasks.
struct Job : Ranges {
  using Ranges::Ranges;

  void work() {
    for (int64_t range = 0; (range = taken.fetch_add(1)) < size();) {
      run(range);
      if (done.fetch_add(1) + 1 == size()) done.notify_one();
    }
  }

  static void task(void* share) {
    const std::unique_ptr<std::shared_ptr<Job>> job(static_cast<std::shared_ptr<Job>*>(share));
    (*job)->work();
  }

  std::atomic<int64_t> taken = 0;
  std::atomic<int32_t> done = 0;
};

// Frees what a function of XLA's returned, if it is an error.
bool failed(const XLA_FFI_CallFrame& frame, XLA_FFI_Error* error) {
  if (error == nullptr) return false;
  XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  frame.api->XLA_FFI_Error_Destroy(&args);
  return true;
}

template <typename Args>
const char* read_message(void (*read)(Args*), XLA_FFI_Error* error) {
  Args args{sizeof(Args), nullptr, error};
  read(&args);
  return args.message;
}

// It lasts as long as the error. jaxlib 0.11 has a new name for this entry of the table.
template <typename Api>
const char* message_of(const Api& api, XLA_FFI_Error* error) {
  if constexpr (requires { api.XLA_FFI_Error_GetDetails; }) {
    return read_message(api.XLA_FFI_Error_GetDetails, error);
  } else {
    return read_message(api.XLA_FFI_Error_GetMessage, error);
  }
}

// Throws what a function of XLA's returned, if it is an error. `action` completes "XLA could not ...".
void check(const XLA_FFI_CallFrame& frame, XLA_FFI_Error* error, const char* action) {
  if (error == nullptr) return;
  const auto destroy = [&](XLA_FFI_Error* done) { failed(frame, done); };
  const std::unique_ptr<XLA_FFI_Error, decltype(destroy)> owned(error, destroy);
  throw std::runtime_error(fmt::format("XLA could not {}: {}", action, message_of(*frame.api, error)));
}

}  // namespace

DlopServices Services::table(DLDeviceType platform) {
  if (platform == kDLCPU)
    return {.struct_size = sizeof(DlopServices), .user = this, .parallel_for = parallel_for};
  return {.struct_size = sizeof(DlopServices), .user = this, .allocate = allocate, .release = release};
}

int32_t device_ordinal(const XLA_FFI_CallFrame& frame) {
  XLA_FFI_DeviceOrdinal_Get_Args args{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr, frame.ctx};
  check(frame, frame.api->XLA_FFI_DeviceOrdinal_Get(&args), "name the call's device");
  return args.device_ordinal;
}

void* Services::stream() const {
  XLA_FFI_Stream_Get_Args args{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame_->ctx};
  check(*frame_, frame_->api->XLA_FFI_Stream_Get(&args), "give the call's stream");
  return args.stream;
}

DlopStatus Services::allocate(void* self, DLDevice device, void* /*stream*/, size_t bytes, void** memory) {
  if (device.device_type == kDLCPU) return DLOP_UNSUPPORTED;
  auto& services = *static_cast<Services*>(self);
  const XLA_FFI_CallFrame& frame = *services.frame_;
  XLA_FFI_DeviceMemory_Allocate_Args args{XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE, nullptr, frame.ctx,
                                          bytes + kAlignment - kXlaAlignment, kXlaAlignment};
  try {
    services.lent_.reserve(services.lent_.size() + 1);  // first, so that no memory is held without a record
    check(frame, frame.api->XLA_FFI_DeviceMemory_Allocate(&args), "allocate it");
  } catch (const std::exception&) {
    services.refusal_ = std::current_exception();
    return DLOP_OUT_OF_MEMORY;
  }
  *memory = static_cast<char*>(args.data) + -reinterpret_cast<uintptr_t>(args.data) % kAlignment;
  services.lent_.push_back({*memory, args.data, args.size});
  return DLOP_OK;
}

DlopStatus Services::release(void* self, DLDevice /*device*/, void* /*stream*/, void* memory) {
  auto& services = *static_cast<Services*>(self);
  const XLA_FFI_CallFrame& frame = *services.frame_;
  const auto loan = std::ranges::find(services.lent_, memory, &Loan::aligned);
  XLA_FFI_DeviceMemory_Free_Args args{XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE, nullptr, frame.ctx,
                                      loan->bytes, loan->block};
  services.lent_.erase(loan);
  return failed(frame, frame.api->XLA_FFI_DeviceMemory_Free(&args)) ? DLOP_FAILED : DLOP_OK;
}

void Services::rethrow_explained(const host::Error& error) const {
  if (error.status() != DLOP_OUT_OF_MEMORY || !refusal_) throw error;
  try {
    std::rethrow_exception(refusal_);
  } catch (const std::exception& refusal) {
    throw host::Error(error.status(), fmt::format("{}; {}", error.what(), refusal.what()).c_str());
  }
}

DlopStatus Services::parallel_for(void* self, int64_t count, int64_t grain, DlopRangeBody body,
                                  void* context) {
  const auto& services = *static_cast<Services*>(self);
  const XLA_FFI_CallFrame& frame = *services.frame_;
  int64_t threads = 0;
  XLA_FFI_ThreadPool_NumThreads_Args pool{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr, frame.ctx,
                                          &threads};
  if (failed(frame, frame.api->XLA_FFI_ThreadPool_NumThreads(&pool))) return DLOP_UNSUPPORTED;

  std::shared_ptr<Job> job;
  try {
    job = std::make_shared<Job>(count, grain, threads, body, context);
  } catch (const std::bad_alloc&) {
    return DLOP_OUT_OF_MEMORY;
  }
  for (int64_t helper = 1; helper < job->size(); ++helper) {
    auto* share = new (std::nothrow) std::shared_ptr<Job>(job);
    XLA_FFI_ThreadPool_Schedule_Args task{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr, frame.ctx,
                                          Job::task, share};
    if (share != nullptr && failed(frame, frame.api->XLA_FFI_ThreadPool_Schedule(&task))) delete share;
  }
  job->work();
  for (int32_t done = 0; (done = job->done.load()) < job->size();) job->done.wait(done);
  return job->status();
}

}  // namespace dlop::bridge::xla
