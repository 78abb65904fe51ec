// The few things that are asked of NVIDIA's driver and not of the CUDA runtime, which would make a context.
#pragma once

namespace dlop::impl::nvidia {

// Fails unless this machine has a driver that is new enough for CUDA 13.
void require_driver();

// Whether a context is current on this thread. A new thread has none.
bool thread_has_context();
// Leaves this thread with no current context. The context itself lives on.
void unbind_context();

}  // namespace dlop::impl::nvidia
