// The scratch memory of `parallel_for` comes from the aligned `operator new`, which this program replaces.
// Then scratch is checked much as workspace is.
#pragma once

#include <cstdint>
#include <optional>

namespace dlop::impl::check {

// While there is a fill, new blocks start with it, and to free one that was overrun ends the worker.
void watch_scratch(std::optional<uint8_t> fill);

}  // namespace dlop::impl::check
