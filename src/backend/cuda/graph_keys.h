#pragma once

#include "backend/backend.h"

namespace dlop::impl::cuda {

// As Backend's.
const uint64_t* record_key(Launch& launch, KeySource source);

}  // namespace dlop::impl::cuda
