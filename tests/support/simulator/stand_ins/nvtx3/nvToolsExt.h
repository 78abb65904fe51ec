// Stands in for the header of this name.
#pragma once

#include "machine.h"

inline void nvtxRangePushA(const char* name) {
  simulated::machine().traces.emplace_back(name);
  ++simulated::machine().open_traces;
}

inline void nvtxRangePop() { --simulated::machine().open_traces; }
