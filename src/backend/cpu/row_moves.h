// What a pass does to a tile besides its elementwise loop. `R` is the type that rows are computed in.
#pragma once

#include "base/dtype.h"

namespace dlop::impl::cpu {

// Between a tile and the elements of one dtype, which lie `stride` apart.
template <typename R>
struct Codec {
  void (*load)(const char* from, int64_t stride, int64_t count, R* to);
  // An integer saturates, and NaN becomes 0.
  void (*store)(const R* from, int64_t count, char* to, int64_t stride);
};

template <typename R>
struct RowMoves {
  // For this CPU's widest vectors.
  static const RowMoves& best();
  static Codec<R> codec(DLDataType dtype);

  double (*sum)(const R* from, int64_t count);
  double (*max)(const R* from, int64_t count);  // NaN if any is
  void (*add)(const R* from, int64_t count, R* to);
  void (*count_up)(double start, double step, int64_t count, R* to);
};

}  // namespace dlop::impl::cpu
