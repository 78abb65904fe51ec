// Brings a range of any float tensor into the form that a DlopTileLoop takes, and back.
#pragma once

#include <dlop/plugin/elementwise.h>

#include "backend/cpu/loop_nest.h"

namespace dlop::impl::cpu {

struct TiledTensor {
  char* data;  // null for an absent output
  DLDataType dtype;
  LoopNest loops;  // from Walk::find_loops

  // Whether any range can be used where it lies.
  bool is_plain() const { return dtype.bits > 16 && loops.depth() == 1 && loops.inner().from == 1; }

  // Positions [begin, begin + count) where they lie, or null if they need a copy.
  void* in_place(int64_t begin, int64_t count) const {
    const Loop& inner = loops.inner();
    if (dtype.bits == 16 || inner.from != 1 || count % DLOP_TILE_STEP != 0) return nullptr;
    if (loops.depth() == 1) return data + begin * (dtype.bits / 8);
    if (begin % inner.size + count > inner.size) return nullptr;
    return data + loops.offsets(begin).from * (dtype.bits / 8);
  }

  // Widens them into `tile`, and pads it to a multiple of DLOP_TILE_STEP.
  void gather(int64_t begin, int64_t count, void* tile) const;
  void scatter(int64_t begin, int64_t count, const void* tile) const;
};

}  // namespace dlop::impl::cpu
