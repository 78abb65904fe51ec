#pragma once

#include <xla/ffi/api/c_api.h>

#include <dlop/host.hpp>
#include <exception>
#include <vector>

namespace dlop::bridge::xla {

// The index of the CUDA device that the call is for.
int32_t device_ordinal(const XLA_FFI_CallFrame& frame);

// What XLA lends a call: its threads on the CPU, and its stream and memory on CUDA.
class Services {
 public:
  // The table holds this object's address.
  DlopServices table(DLDeviceType platform);

  // `frame` must last until the op has run.
  void enter(const XLA_FFI_CallFrame& frame) {
    frame_ = &frame;
    if (refusal_) refusal_ = nullptr;
  }
  void* stream() const;
  // Throws the error of the op's run, with XLA's own words if XLA refused it memory.
  [[noreturn]] void rethrow_explained(const host::Error& error) const;

 private:
  // XLA wants a block back with its size.
  struct Loan {
    void* aligned;
    void* block;
    size_t bytes;
  };

  static DlopStatus allocate(void* self, DLDevice device, void* stream, size_t bytes, void** memory);
  static DlopStatus release(void* self, DLDevice device, void* stream, void* memory);
  static DlopStatus parallel_for(void* self, int64_t count, int64_t grain, DlopRangeBody body, void* context);

  const XLA_FFI_CallFrame* frame_ = nullptr;
  std::vector<Loan> lent_;
  std::exception_ptr refusal_;
};

}  // namespace dlop::bridge::xla
