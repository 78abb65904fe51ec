#pragma once

#include <dlop/host.h>
#include <xla/ffi/api/c_api.h>

#include <unordered_map>

namespace dlop::bridge::xla {

// What XLA lends a call: its threads on the CPU, and its device, stream and memory on CUDA.
class Services {
 public:
  // The table holds this object's address.
  DlopServices table(DLDeviceType platform);

  // `frame` must last until the op has run.
  void enter(const XLA_FFI_CallFrame& frame) { frame_ = &frame; }
  int32_t device_ordinal() const;
  void* stream() const;

 private:
  static DlopStatus allocate(void* self, DLDevice device, void* stream, size_t bytes, void** memory);
  static DlopStatus release(void* self, DLDevice device, void* stream, void* memory);
  static DlopStatus parallel_for(void* self, int64_t count, int64_t grain, DlopRangeBody body, void* context);

  // Frees what a function of XLA's returned, if it is an error.
  bool failed(XLA_FFI_Error* error) const;

  const XLA_FFI_CallFrame* frame_ = nullptr;
  std::unordered_map<void*, size_t> lent_;  // XLA wants a block's size back with it
};

}  // namespace dlop::bridge::xla
