#include "backend/cuda/loops.h"
#include "backend/cuda/operations.h"

namespace dlop::impl::cuda {
namespace {

struct alignas(16) Widest {
  uint64_t words[2];
};

// A thread moves one unit of a run of bytes. The loops' strides are in elements.
struct CopyUnit {
  template <typename Unit>
  static DLOP_DEVICE void move(const char* source, char* target) {
    *reinterpret_cast<Unit*>(target) = *reinterpret_cast<const Unit*>(source);
  }

  DLOP_DEVICE void operator()(uint64_t i) const {
    const uint64_t run = i / units_in_run;
    const auto within = static_cast<int64_t>(i - run * units_in_run) * unit;
    const LoopNest::Offsets at = loops.offsets(run);
    const char* source = from + at.from * element + within;
    char* target = to + at.to * element + within;
    if (unit == 16) return move<Widest>(source, target);
    if (unit == 8) return move<uint64_t>(source, target);
    if (unit == 4) return move<uint32_t>(source, target);
    unit == 2 ? move<uint16_t>(source, target) : move<uint8_t>(source, target);
  }

  const char* from;
  char* to;
  int64_t element;
  int64_t unit;
  uint64_t units_in_run;
  Loops loops;
};

// A transpose goes tile by tile if its sizes allow, so that a block uses all of each line that it reads.
Loops tiled(LoopNest nest) {
  constexpr int64_t kTile = 32;
  for (int i = 0; i < nest.depth() - 1; ++i) {
    if (nest[i].from != 1 || nest[i].size % kTile != 0 || nest.inner().size % kTile != 0) continue;
    const Loop written = nest.remove(nest.depth() - 1);
    const Loop read = nest.remove(i);
    Loops loops(nest);
    for (const Loop& loop : {read, written})
      loops.add({loop.size / kTile, loop.from * kTile, loop.to * kTile});
    for (const Loop& loop : {read, written}) loops.add({kTile, loop.from, loop.to});
    return loops;
  }
  return Loops(nest);
}

}  // namespace

void copy(Launch& launch, const DLTensor& from, const DLTensor& to) {
  LoopNest nest;
  for (int i = 0; i < to.ndim; ++i) nest.add({to.shape[i], from.strides[i], to.strides[i]});
  nest.simplify(&Loop::to);
  const int64_t element = element_bytes(to.dtype);
  int64_t run = element;
  if (nest.inner().from == 1 && nest.inner().to == 1) run *= nest.remove(nest.depth() - 1).size;

  uint64_t steps =
      reinterpret_cast<uintptr_t>(from.data) | reinterpret_cast<uintptr_t>(to.data) | run | sizeof(Widest);
  for (int i = 0; i < nest.depth(); ++i) steps |= nest[i].from * element | nest[i].to * element;
  const auto unit = static_cast<int64_t>(steps & -steps);
  for_each(launch, nest.count() * (run / unit),
           CopyUnit{static_cast<const char*>(from.data), static_cast<char*>(to.data), element, unit,
                    static_cast<uint64_t>(run / unit), tiled(nest)});
}

}  // namespace dlop::impl::cuda
