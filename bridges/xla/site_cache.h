#pragma once

#include <dlop/host.h>
#include <xla/ffi/api/c_api.h>

namespace dlop::bridge::xla {

// Runs a custom call on a Site that is kept for it, in a cache of bounded size that takes no lock.
//
// XLA could keep the Site itself, but the layout of that part of its API changes between releases. Instead,
// the call's first attribute is a hash of the others and of its shapes.
void run_cached(const XLA_FFI_CallFrame& frame, DLDeviceType platform);

}  // namespace dlop::bridge::xla
