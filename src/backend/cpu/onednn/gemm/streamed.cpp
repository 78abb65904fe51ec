// With few rows in c, packing b would cost more than the product, so b is read once, where it lies. With few
// columns, the same goes for a, and the product is turned round.
#include <bit>
#include <cstring>

#include "backend/cpu/onednn/gemm/product.h"
#include "backend/cpu/onednn/gemm/stream_kernels.h"
#include "backend/cpu/onednn/gemm/workers.h"
#include "backend/cpu/onednn/plans.h"

namespace dlop::impl::cpu {
namespace {

// A task holds this much of `few` at a time, and half as much of the sums. The kernels keep going back to
// both, which must stay in the second-level cache.
constexpr int64_t kPartBytes = 128 << 10;
constexpr int64_t kTaskElements = 1 << 14;  // of the large operand: the least that are worth a thread's start

class StreamedProduct {
 public:
  explicit StreamedProduct(const Product& product)
      : product_(product), sides_(product), dtype_(product.sum_dtype()) {
    const int64_t rows = sides_.few.rows;
    const int64_t at_once = stream_rows(allowed_isa());
    padded_rows_ =
        rows < at_once ? static_cast<int64_t>(std::bit_ceil<uint64_t>(rows)) : round_up(rows, at_once);
    const int64_t most = kPartBytes / (padded_rows_ * element_bytes(dtype_));
    depth_steps_ = divide_up(product.depth(), most);
    most_columns_ = most / 2;
  }

  void run(Launch& launch, int threads) const {
    const Matrices& large = sides_.large;
    const int64_t columns = large.batches * large.columns;
    const int64_t work = large.rows * divide_up(padded_rows_, 4);
    const int64_t workers = std::clamp<int64_t>(columns / divide_up(kTaskElements, work), 1, threads);
    const int64_t wanted =
        round_up(divide_up(large.columns, most_columns_), divide_up(workers, large.batches));
    const int64_t parts = std::clamp<int64_t>(large.columns / kMostLanes, 1, wanted);
    share_tasks(launch, large.batches * parts, workers, [&](int64_t task, char* memory) {
      const int64_t first = cut(large.columns, task % parts, parts);
      run_task(task / parts, first, cut(large.columns, task % parts + 1, parts) - first, memory);
    });
  }

 private:
  // Where one of so many nearly equal parts starts. None is shorter than a step, unless it is the only one.
  static int64_t cut(int64_t size, int64_t part, int64_t parts) {
    return part == parts ? size : size / kMostLanes * part / parts * kMostLanes;
  }

  // An uninitialised matrix at `memory`, which moves past it.
  Matrices take(char*& memory, int64_t columns) const {
    const int64_t bytes = element_bytes(dtype_);
    // An odd number of cache lines keeps the rows in different sets of the cache.
    const int64_t row_bytes = round_up(columns * bytes + kSumsMargin, 64) | 64;
    const Matrices taken = Matrices::one(memory, dtype_, padded_rows_, columns, row_bytes / bytes);
    memory += padded_rows_ * row_bytes;
    return taken;
  }

  void run_task(int64_t batch, int64_t first, int64_t count, char* memory) const {
    const int64_t rows = sides_.few.rows;
    const Matrices sums = take(memory, count);
    for (int64_t step = 0; step < depth_steps_; ++step) {
      const int64_t k = cut(product_.depth(), step, depth_steps_);
      const int64_t depth = cut(product_.depth(), step + 1, depth_steps_) - k;
      char* end = memory;
      const Matrices few = take(end, depth);
      if (step == 0) std::memset(sums.data, 0, memory - sums.at(0, 0));
      std::memset(few.at(rows, 0), 0, end - few.at(rows, 0));
      copy_matrix(sides_.few.matrix(batch).part(0, k, rows, depth), few.part(0, 0, rows, depth));
      add_streamed(few, sides_.large.matrix(batch).part(k, first, depth, count), sums);
    }
    const Matrices c = product_.c.matrix(batch);
    const Matrices done = sums.part(0, 0, rows, count);
    if (!sides_.turned) {
      return transform_matrix(done, c.part(0, first, rows, count), product_.epilogue.from(first, c.dtype));
    }
    const Matrices upright = Matrices::one(memory, dtype_, count, rows, rows);
    copy_matrix(done.transposed(), upright);
    transform_matrix(upright, c.part(first, 0, count, rows), product_.epilogue);
  }

  const Product& product_;
  Sides sides_;
  DLDataType dtype_;
  int64_t padded_rows_;
  int64_t depth_steps_;
  int64_t most_columns_;
};

}  // namespace

void multiply_streamed(Launch& launch, int threads, const Product& product) {
  StreamedProduct(product).run(launch, threads);
}

}  // namespace dlop::impl::cpu
