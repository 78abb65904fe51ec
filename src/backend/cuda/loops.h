#pragma once

#include "backend/cpu/loop_nest.h"
#include "backend/cuda/grid.h"

namespace dlop::impl::cuda {

using cpu::divide_up;
using cpu::Loop;
using cpu::LoopNest;

// Nested loops as a kernel's argument, outermost first.
struct Loops {
  explicit Loops(const LoopNest& nest) {
    for (int i = 0; i < nest.depth(); ++i) add(nest[i]);
  }
  void add(const Loop& loop) { loops[depth++] = loop; }

  DLOP_DEVICE LoopNest::Offsets offsets(uint64_t step) const {
    LoopNest::Offsets at;
    for (int i = depth - 1; i >= 0; --i) {
      const uint64_t rest = i > 0 ? step / static_cast<uint64_t>(loops[i].size) : 0;
      const auto index = static_cast<int64_t>(step - rest * loops[i].size);
      at.from += index * loops[i].from;
      at.to += index * loops[i].to;
      step = rest;
    }
    return at;
  }

  Loop loops[DLOP_MAX_RANK + 2] = {};  // tiling splits two
  int depth = 0;
};

}  // namespace dlop::impl::cuda
