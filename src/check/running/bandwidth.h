#pragma once

#include "check/running/device.h"

namespace dlop::impl::check {

// The most bytes a second that plain loops read and write in memory far larger than any cache: on `device`,
// or if that is null on `threads` threads of the CPU, where 0 means all.
double measure_bandwidth(Device* device, int threads);

}  // namespace dlop::impl::check
