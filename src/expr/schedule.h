// A body as passes over a row. A pass is elementwise, so a reduction or a rearranged row ends a stage.
#pragma once

#include "expr/body.h"
#include "expr/tile.h"

namespace dlop::impl::expr {

// What a schedule is made for.
struct Variant {
  uint64_t absent = 0;      // a bit for each input, which then counts as zeros
  uint64_t unwanted = 0;    // and for each output
  bool keeps_rows = false;  // whether a costly row is kept for later passes, and not computed again

  auto operator<=>(const Variant&) const = default;
};

// A longer row keeps nothing, since that would take as much memory as its input. On the CPU its passes are
// split among the threads.
inline constexpr int64_t kLongRow = 65536;

// Where a pass finds or puts its element i: at start + i * step, both of which are uniform nodes.
struct Place {
  enum class Kind { kInput, kOutput, kBuffer, kPosition, kSum, kMax };
  Kind kind;
  int32_t index;  // of the tensor or the buffer; or the node that a reduction gives
  Id start = kNone;
  Id step = kNone;
};

struct Pass {
  Id length;
  std::vector<Place> reads;   // for the tile's inputs; kPosition reads start + i * step itself
  std::vector<Place> writes;  // for its results
  Tile tile;                  // whose attributes are scalars of the row
  std::vector<DlopUse> uses;  // for its reads and then its writes
};

struct Stage {
  std::vector<Id> scalars;  // computed first, in this order; no uniform node or reduction is among them
  std::vector<Pass> passes;
};

struct Schedule {
  Schedule(const Body& whole, const Variant& variant);

  // Whether rows are computed in f64, and not in f32. `dtypes` are those of the inputs and then the outputs,
  // with no bits for one that is absent. `longest` is from `longest_row`.
  bool needs_f64(std::span<const DLDataType> dtypes, int64_t longest) const;

  // Only what is wanted, and nothing that serves derivatives alone. Unwanted outputs have no node.
  Body body;
  std::vector<Stage> stages;
  // The length of each row of scratch. It starts as zeros, and each row writes the same elements of it.
  std::vector<Id> buffers;
  bool uses_positions = false;
};

// As Schedule::body.
Body specialised(const Body& whole, const Variant& variant);

}  // namespace dlop::impl::expr
