// A schedule as CUDA source. It includes no header, and holds no text of the plugin's.
#pragma once

#include "expr/cuda_source.h"
#include "expr/schedule.h"

namespace dlop::impl::expr {

inline constexpr int kWarpThreads = 32;
// Of a summed output, which one block of the second launch adds up.
inline constexpr int kColumnsPerBlock = 8;
// The most packets of a row that a thread loads before it computes.
inline constexpr int kRowPacketsPerThread = 4;
// Of a block's scratch. A kernel may declare 48 KiB, and its reductions take up to 9.
inline constexpr int kMostSharedBytes = 32 << 10;

// All that a kernel is specialised on, besides its schedule.
struct RowVariant {
  struct Layout {
    DLDataType dtype;  // with no bits if the tensor is absent
    int depth;         // of the loops over its `...`

    bool operator==(const Layout&) const = default;
  };

  bool is_f64;
  int group;                    // the threads that share a row, a power of two: some of a warp, or a block
  std::vector<Layout> tensors;  // inputs, then outputs
  bool wide_index = false;      // for rows of 2^31 elements or more
  int shared = 0;               // the elements of a block's scratch, if that lies in shared memory

  int threads() const { return group > kWarpThreads ? group : 4 * kWarpThreads; }  // of a block
  int width() const;                                                               // of a packet, in elements

  bool operator==(const RowVariant&) const = default;
};

// The uniform nodes whose values a kernel is given.
std::vector<Id> uniform_arguments(const Schedule& schedule);

// The kernel's one argument is a row of 64-bit words:
// - 0 for the first launch, which runs the rows; or 1 + the index of a summed output, for a launch that adds
//   up its totals;
// - the number of rows, and of groups; each group takes every so-manyth row;
// - the scratch, and the elements of it that each group has;
// - where to put three doubles for a failed check: its number from 1, the index and the length;
// - each buffer's offset in a group's scratch;
// - each uniform argument, as a double;
// - for each tensor that is there: its address, its row's stride, the offset of its totals in a group's
//   scratch, and its loops' sizes and strides.
std::string cuda_source(const Schedule& schedule, const RowVariant& variant);

}  // namespace dlop::impl::expr
