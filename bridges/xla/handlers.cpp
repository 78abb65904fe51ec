// What the bridge exports: one XLA FFI handler for each platform, which serves every op.
#include <algorithm>

#include "xla/site.h"
#include "xla/site_cache.h"

namespace dlop::bridge::xla {
namespace {

XLA_FFI_Error* make_error(const XLA_FFI_CallFrame& frame, XLA_FFI_Error_Code code, const char* message) {
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, code};
  return frame.api->XLA_FFI_Error_Create(&args);
}

XLA_FFI_Error_Code code_of(DlopStatus status) {
  switch (status) {
    case DLOP_INVALID_ARGUMENT:
      return XLA_FFI_Error_Code_INVALID_ARGUMENT;
    case DLOP_UNSUPPORTED:
      return XLA_FFI_Error_Code_UNIMPLEMENTED;
    case DLOP_OUT_OF_MEMORY:
      return XLA_FFI_Error_Code_RESOURCE_EXHAUSTED;
    default:
      return XLA_FFI_Error_Code_INTERNAL;
  }
}

// XLA refuses a handler that claims a newer API than its own. The bridge uses nothing that minor version 1
// lacks, so it claims no more than the runtime has.
void describe(const XLA_FFI_CallFrame& frame, XLA_FFI_Metadata& metadata) {
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                          std::clamp(frame.api->api_version.minor_version, 1, XLA_FFI_API_MINOR)};
  metadata.traits = 0;
}

XLA_FFI_Error* handle(const XLA_FFI_CallFrame& frame, DLDeviceType platform) noexcept {
  for (auto* extension = frame.extension_start; extension; extension = extension->next) {
    if (extension->type != XLA_FFI_Extension_Metadata) continue;
    describe(frame, *reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata);
    return nullptr;
  }
  try {
    run_cached(frame, platform);
    return nullptr;
  } catch (const host::Error& error) {
    return make_error(frame, code_of(error.status()), error.what());
  } catch (const std::exception& error) {
    return make_error(frame, XLA_FFI_Error_Code_INTERNAL, error.what());
  }
}

}  // namespace

extern "C" {

DLOP_API XLA_FFI_Error* dlop_xla_cpu(XLA_FFI_CallFrame* frame) { return handle(*frame, kDLCPU); }
DLOP_API XLA_FFI_Error* dlop_xla_cuda(XLA_FFI_CallFrame* frame) { return handle(*frame, kDLCUDA); }

// False if there is no memory for it.
DLOP_API bool dlop_xla_add_op(const char* name, const DlopOp* op) {
  try {
    add_op(name, *op);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

DLOP_API void dlop_xla_on_unknown_op(void (*hook)(const char* name)) { on_unknown_op(hook); }
}

}  // namespace dlop::bridge::xla
