// The kernel of a packed product. It keeps a tile of c in registers: six rows, of four vectors with AVX-512
// and of two otherwise. A word is a float, a double, or two 8-bit neighbours along K as 16-bit integers.
#pragma once

#include "backend/cpu/isa.h"
#include "backend/cpu/onednn/matrices.h"

namespace dlop::impl::cpu {

inline constexpr int64_t kTileRows = 6;
constexpr int64_t tile_vectors(Isa isa) { return isa == Isa::kAvx512 ? 4 : 2; }

// Fetches a matrix into the second-level cache, one line at a time, while the kernel works on another.
class Lookahead {
 public:
  Lookahead() = default;
  explicit Lookahead(Matrices matrix) {
    if (!matrix.has_dense_rows()) matrix = matrix.transposed();
    run_bytes_ = matrix.columns * element_bytes(matrix.dtype);
    apart_ = matrix.row_stride * element_bytes(matrix.dtype);
    runs_left_ = matrix.rows;
    next_ = reinterpret_cast<uintptr_t>(matrix.data);
    run_end_ = next_ + run_bytes_;
  }

  bool is_done() const { return runs_left_ <= 0; }
  void fetch_line() {
    __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);  // NOLINT(performance-no-int-to-ptr)
    next_ = (next_ | 63) + 1;
    if (next_ >= run_end_) [[unlikely]] {
      run_end_ += apart_;
      next_ = run_end_ - run_bytes_;
      --runs_left_;
    }
  }

 private:
  uintptr_t next_ = 0;
  uintptr_t run_end_ = 0;
  int64_t run_bytes_ = 0;
  int64_t apart_ = 0;
  int64_t runs_left_ = 0;
};

// c = relu(a @ b + addend + bias), where each of the last three steps is optional. Strides are in words.
struct TileJob {
  const void* a;
  int64_t a_row_stride;
  int64_t a_step;
  const void* b;  // a panel, which holds a whole tile's vectors for each word along K
  int64_t words;
  void* c;
  int64_t c_stride;
  int64_t rows;
  int64_t columns;
  const void* addend;  // laid out as c, which it may be
  const void* bias;
  bool relu;
  Lookahead lookahead;
};

using TileKernel = void (*)(TileJob& job);

// The kernel for sums of this dtype, in a tile of this size or less.
TileKernel tile_kernel(Isa isa, DLDataType sums, int64_t rows, int64_t columns);

}  // namespace dlop::impl::cpu
