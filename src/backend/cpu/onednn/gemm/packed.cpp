// A block of b is packed into panels that stay in the second-level cache. Six rows of a at a time stay in the
// first, and meet each panel. Sums get their epilogue as soon as they are complete.
#include <unistd.h>

#include <numeric>
#include <utility>

#include "backend/cpu/memory.h"
#include "backend/cpu/onednn/gemm/packing.h"
#include "backend/cpu/onednn/gemm/product.h"
#include "backend/cpu/onednn/gemm/tile.h"
#include "backend/cpu/onednn/gemm/workers.h"
#include "backend/cpu/onednn/plans.h"

namespace dlop::impl::cpu {
namespace {

constexpr int64_t kTaskWork = 1 << 18;         // the least multiplications that are worth a thread's start
constexpr int64_t kStripRows = 8 * kTileRows;  // of a, packed at a time
constexpr int64_t kMostBlockBytes = kThreadMemoryBytes / 2;

// A quarter of the second-level cache, which leaves room for the next block, and for a and c to pass through.
const int64_t kBlockBytes =
    std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE) / 4, 128 << 10, kMostBlockBytes);

// How b is cut into blocks. Only the cut along K changes a result, so only the width follows the cache.
struct Blocks {
  explicit Blocks(const Product& product)
      : word_bytes(element_bytes(product.sum_dtype())),
        panel(tile_vectors(allowed_isa()) * static_cast<int>(allowed_isa()) / word_bytes) {
    // An a that must be packed is packed again for each block, so it gets shallower and wider ones.
    const bool packs_a = product.a.dtype != product.sum_dtype() || !product.a.has_dense_rows();
    const int64_t most = (packs_a ? 1024 : 2048) / word_bytes * (is_8_bit_integer(product.a.dtype) ? 2 : 1);
    depth = round_up(divide_up(product.depth(), divide_up(product.depth(), most)), 16);
    words = word_count(product.a.dtype, std::min(depth, product.depth()));
    const int64_t bytes = std::min(packs_a ? 2 * kBlockBytes : kBlockBytes, kMostBlockBytes);
    width = std::max<int64_t>(bytes / (words * word_bytes * panel), 1) * panel;
  }

  int64_t word_bytes;
  int64_t panel;  // columns
  int64_t depth;
  int64_t words;
  int64_t width;
};

// All of b's panels: for each block along K, for each of b's panels from left to right.
struct PackedWhole final : KeptCopy::Content {
  PackedWhole(Launch& launch, const Matrices& b, DLDataType sums, const Blocks& blocks)
      : depth(blocks.depth),
        columns(round_up(b.columns, blocks.panel)),
        memory(round_up(word_count(b.dtype, b.rows), 16) * columns * blocks.word_bytes) {
    launch.parallel_for(columns / blocks.panel, 1, [&](int64_t begin, int64_t end) {
      for (int64_t k = 0, first = begin * blocks.panel; k < b.rows; k += depth) {
        pack_panels(b.part(k, first, depth, (end - begin) * blocks.panel), sums, blocks.panel,
                    static_cast<char*>(block(b, blocks, k, first).data));
      }
    });
  }

  // The bytes of a block.
  Matrices block(const Matrices& b, const Blocks& blocks, int64_t k, int64_t column) const {
    const int64_t column_bytes = word_count(b.dtype, std::min(depth, b.rows - k)) * blocks.word_bytes;
    char* first =
        memory.data() + word_count(b.dtype, k) * columns * blocks.word_bytes + column * column_bytes;
    return Matrices::flat(first, kU8, std::min(blocks.width, columns - column) * column_bytes);
  }

  int64_t depth;
  int64_t columns;
  AlignedBytes memory;
};

// How c is cut into tasks.
struct Grid {
  // Each task packs its own part of b and reads its own of a, which costs as much as some more rows or
  // columns.
  Grid(const Matrices& c, int64_t panel, int64_t workers) {
    const int64_t parts = divide_up(workers, std::gcd(workers, c.batches));
    int64_t least = INT64_MAX;
    for (int64_t wanted = parts; wanted > 0; --wanted) {
      const int64_t width = round_up(divide_up(c.columns, wanted), panel);
      const int64_t height = round_up(divide_up(c.rows, parts / wanted), 2);
      const int64_t cost = (height + 16) * (std::min(width, c.columns) + 8);
      if (cost < least) least = cost, rows = height, columns = width;
    }
    if (c.batches >= 8 * workers) rows = c.rows, columns = c.columns;
    down = divide_up(c.rows, rows);
    across = divide_up(c.columns, columns);
  }

  int64_t rows = 0;
  int64_t columns = 0;
  int64_t down;
  int64_t across;
};

class PackedProduct {
 public:
  PackedProduct(Launch& launch, const Product& product, KeptCopy* kept)
      : product_(product), blocks_(product), sums_(product.c), after_(product.epilogue) {
    const DLDataType dtype = product.sum_dtype();
    if (product.c.dtype == dtype && is_float(dtype) && after_.alpha == 1 &&
        (after_.beta == 0 || after_.beta == 1)) {
      in_kernel_ = std::exchange(after_, {});
      sums_ = product.c.moved(in_kernel_.offsets.before);
      if (in_kernel_.activation != DLOP_ACTIVATION_RELU || sums_.data != product.c.data)
        std::swap(after_.activation, in_kernel_.activation);
    } else if (product.c.dtype != dtype || after_.beta != 0) {
      sums_ = product.c.scratch(launch, dtype);
    }
    const Matrices& b = product.b;
    if (kept != nullptr && (b.batches == 1 || b.batch_stride == 0) && b.columns >= blocks_.panel) {
      whole_ = kept->find<PackedWhole>();
      if (whole_ == nullptr || whole_->depth != blocks_.depth)
        whole_ = &kept->make<PackedWhole>(launch, b, dtype, blocks_);
    }
  }

  const Blocks& blocks() const { return blocks_; }

  void run_task(const Grid& grid, int64_t task, char* memory) const {
    const int64_t batch = task / grid.across / grid.down;
    const int64_t row = task / grid.across % grid.down * grid.rows;
    const int64_t first = task % grid.across * grid.columns;
    const int64_t end = std::min(first + grid.columns, product_.c.columns);
    const Matrices b = product_.b.matrix(batch);
    const auto source = [&](int64_t k, int64_t column) {
      if (whole_ != nullptr) return whole_->block(b, blocks_, k, column);
      return b.part(k, column, blocks_.depth, std::min(blocks_.width, end - column));
    };
    for (int64_t column = first; column < end; column += blocks_.width) {
      const auto part = [&](const Matrices& whole) {
        return whole.matrix(batch).part(row, column, grid.rows, std::min(blocks_.width, end - column));
      };
      for (int64_t k = 0; k < b.rows; k += blocks_.depth) {
        const bool last = k + blocks_.depth >= b.rows;
        Block block{product_.a.matrix(batch).part(row, k, grid.rows, blocks_.depth),
                    whole_ != nullptr ? static_cast<char*>(source(k, column).data) : memory,
                    part(sums_),
                    part(product_.c),
                    column,
                    k == 0,
                    last};
        if (whole_ == nullptr) pack_panels(source(k, column), sums_.dtype, blocks_.panel, memory);
        if (!last) {
          block.next = Lookahead(source(k + blocks_.depth, column));
        } else if (column + blocks_.width < end) {
          block.next = Lookahead(source(0, column + blocks_.width));
        }
        multiply_block(block, memory + kMostBlockBytes);
      }
    }
  }

 private:
  struct Block {
    Matrices a;
    const char* panels;
    Matrices sums;
    Matrices c;
    int64_t column;
    bool is_first;  // along K
    bool is_last;
    Lookahead next;
  };

  void multiply_block(const Block& block, char* memory) const {
    const Matrices& sums = block.sums;
    const Matrices addend = block.is_first ? block.c.moved(in_kernel_.offsets.addend) : sums;
    const Isa isa = allowed_isa();
    const int64_t panel = blocks_.panel;
    const TileKernel whole_kernel = tile_kernel(isa, sums.dtype, kTileRows, panel);
    TileJob job{.words = word_count(block.a.dtype, block.a.columns),
                .c_stride = sums.row_stride,
                .relu = block.is_last && in_kernel_.activation == DLOP_ACTIVATION_RELU,
                .lookahead = block.next};
    for (int64_t strip = 0; strip < sums.rows; strip += kStripRows) {
      const Matrices a = pack_rows(block.a.part(strip, 0, kStripRows, block.a.columns), sums.dtype, memory);
      job.a_row_stride = a.row_stride;
      job.a_step = a.column_stride;
      for (int64_t i = 0; i < a.rows; i += kTileRows) {
        job.a = a.at(i, 0);
        job.rows = std::min(kTileRows, a.rows - i);
        for (int64_t j = 0; j < sums.columns; j += panel) {
          job.b = block.panels + j * job.words * blocks_.word_bytes;
          job.c = sums.at(strip + i, j);
          job.addend = block.is_first && in_kernel_.beta == 0 ? nullptr : addend.at(strip + i, j);
          job.columns = std::min(panel, sums.columns - j);
          job.bias = block.is_last ? in_kernel_.from(block.column + j, sums.dtype).bias : nullptr;
          const bool is_whole = job.rows == kTileRows && job.columns == panel;
          (is_whole ? whole_kernel : tile_kernel(isa, sums.dtype, job.rows, job.columns))(job);
        }
      }
      if (!block.is_last) continue;
      transform_matrix(sums.part(strip, 0, kStripRows, sums.columns),
                       block.c.part(strip, 0, kStripRows, sums.columns),
                       after_.from(block.column, block.c.dtype));
    }
  }

  const Product& product_;
  Blocks blocks_;
  Matrices sums_;       // c itself or `before`, if that can hold them
  Epilogue in_kernel_;  // what the kernel does of the epilogue
  Epilogue after_;      // the rest
  const PackedWhole* whole_ = nullptr;
};

}  // namespace

void multiply_packed(Launch& launch, int threads, const Product& product, KeptCopy* kept) {
  const Matrices& c = product.c;
  const PackedProduct packed(launch, product, kept);
  const int64_t worthwhile = c.batches * c.rows * c.columns / divide_up(kTaskWork, product.depth() + 16);
  const int64_t workers = std::clamp<int64_t>(worthwhile, 1, threads);
  const Grid grid(c, packed.blocks().panel, workers);
  share_tasks(launch, c.batches * grid.down * grid.across, workers,
              [&](int64_t task, char* memory) { packed.run_task(grid, task, memory); });
}

}  // namespace dlop::impl::cpu
