// Brings a range of any float tensor into the form that a DlopTileLoop takes, and back.
#pragma once

#include <dlop/plugin/elementwise.h>
#include <xmmintrin.h>

#include "backend/cpu/loop_nest.h"

namespace dlop::impl::cpu {

struct TiledTensor {
  char* data;  // null for an absent output
  DLDataType dtype;
  LoopNest loops;         // from Walk::find_loops
  bool streamed = false;  // whether it is an output that is written with `stream`

  // Whether any range can be used where it lies.
  bool is_plain() const { return dtype.bits > 16 && loops.depth() == 1 && loops.inner().from == 1; }

  // Whether it has several rows, of which each is long enough to be worth using where it lies.
  bool has_plain_rows() const {
    const Loop& inner = loops.inner();
    return dtype.bits > 16 && loops.depth() > 1 && inner.from == 1 && inner.size >= 256 &&
           inner.size % DLOP_TILE_STEP == 0;
  }

  bool can_stream() const { return reinterpret_cast<uintptr_t>(data) % sizeof(__m128) == 0; }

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

// Asks for the lines one page further on, where the hardware's own prefetching stops. They need not exist.
inline void prefetch_ahead(const void* at, int64_t bytes) {
  constexpr int64_t kAhead = 4096;
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(static_cast<const char*>(at) + kAhead + i);
}

// Copies past the caches, and so without first reading the lines that it overwrites.
inline void stream(char* to, const char* from, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += sizeof(__m128)) {
    _mm_stream_ps(reinterpret_cast<float*>(to + i), _mm_load_ps(reinterpret_cast<const float*>(from + i)));
  }
}

// Other threads see what `stream` wrote only once one of these has ended.
struct StreamFence {
  ~StreamFence() { _mm_sfence(); }
};

}  // namespace dlop::impl::cpu
