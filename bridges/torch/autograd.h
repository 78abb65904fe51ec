// A native kernel for the keys of autograd and of version counters, which spares ordinary calls a visit to
// Python.
#pragma once

#include "call.h"
#include "internals.h"

namespace dlop::torch {

struct AutogradHooks {
  nb::object differentiate;  // (*arguments): the Python kernel
  nb::object record;         // (outputs, *arguments): adds a call that has run to the graph
  nb::object bump_versions;  // (*arguments): the Python kernel for ADInplaceOrView
};

// The dispatch keys that have native kernels.
enum class Key : uint8_t { kBackend, kAutograd, kInplace };

// Leaves the results in `call`'s outputs.
void run_for(Key key, Call& call, const AutogradHooks& hooks);

}  // namespace dlop::torch
