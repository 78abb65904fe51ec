// Runs a plugin's compiled loop over tensors of any layout, a tile at a time.
#include "backend/elementwise.h"

#include <vector>

#include "backend/cpu/interpreter.h"
#include "backend/cpu/operations.h"
#include "backend/cpu/tiles.h"
#include "backend/walk.h"
#include "expr/elementwise.h"

namespace dlop::impl {
namespace {

using cpu::divide_up;
using cpu::kLongestTile;
using cpu::kWorkPerThread;
using cpu::TiledTensor;

// All the tiles of one thread, which stay in its first-level cache.
constexpr int64_t kScratchBytes = 16384;
constexpr int64_t kStripWidth = 64;
// A cheap function of more bytes than the caches hold waits on memory, and is streamed. Its tiles are short,
// so that reads and writes overlap.
constexpr int64_t kCheapCostPerTensor = 12;
constexpr int64_t kCachedBytes = int64_t{32} << 20;
constexpr int64_t kStreamedTileBytes = 1024;

class CpuElementwise final : public ElementwisePlan {
 public:
  explicit CpuElementwise(const DlopElementwise& function)
      : interpreted_(function.loop_f32 == nullptr ? std::optional<cpu::Interpreted>(function) : std::nullopt),
        function_(interpreted_ ? static_cast<const DlopElementwise&>(*interpreted_) : function),
        tensors_(function.num_inputs + function.num_outputs),
        cost_(expr::cost_of(function)),
        grain_(divide_up(kWorkPerThread, cost_ * DLOP_TILE_STEP)) {}

  void run(Launch& launch, const ElementwiseRequest& request) override {
    Walk walk(*request.leader);
    const int across = find_crossing(walk, request);
    if (across < 0) return run_walk(launch, request, walk, 0);

    Walk rest = walk;
    Walk::Step& left = rest[rest.depth() - 1];
    const int64_t in_strips = left.size / kStripWidth * kStripWidth;
    walk.cut_into_strips(across, kStripWidth);
    run_walk(launch, request, walk, 0);
    left.size -= in_strips;
    if (left.size > 0) run_walk(launch, request, rest, in_strips);
  }

 private:
  // A step along which some tensor is dense while the innermost jumps across it, as in a transpose; or -1.
  static int find_crossing(Walk& walk, const ElementwiseRequest& request) {
    const int inner = walk.depth() - 1;
    if (inner < 1 || walk.depth() == DLOP_MAX_RANK || walk[inner].size < 2 * kStripWidth) return -1;
    for (const DLTensor* tensor : request.tensors) {
      if (tensor == nullptr || std::abs(tensor->strides[walk[inner].dim]) < DLOP_TILE_STEP) continue;
      for (int i = 0; i < inner; ++i) {
        if (std::abs(tensor->strides[walk[i].dim]) == 1) return i;
      }
    }
    return -1;
  }

  // The walk starts `skipped` positions along its innermost dimension.
  void run_walk(Launch& launch, const ElementwiseRequest& request, Walk& walk, int64_t skipped) {
    const DLDataType dtype = request.leader->dtype;
    all_plain_ = true;
    row_ = INT64_MAX;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      TiledTensor& tiled = tensors_[i];
      tiled.data = nullptr;
      if (const DLTensor* tensor = request.tensors[i]) {
        tiled.data = static_cast<char*>(tensor->data);
        if (skipped > 0)
          tiled.data += skipped * tensor->strides[walk[walk.depth() - 1].dim] * (dtype.bits / 8);
        tiled.dtype = dtype;
        walk.find_loops(*tensor, tiled.loops);
        if (tiled.has_plain_rows()) row_ = std::min(row_, tiled.loops.inner().size);
      }
      all_plain_ = all_plain_ && tiled.data != nullptr && tiled.is_plain();
    }
    is_f64_ = dtype == kF64;
    attrs_ = request.attrs;
    count_ = walk.count();
    streaming_ = all_plain_ && count_ * (dtype.bits / 8) > kCachedBytes / std::ssize(tensors_) &&
                 cost_ < kCheapCostPerTensor * std::ssize(tensors_);
    if (streaming_) choose_streamed_outputs();
    const DlopRangeBody body = [](void* self, int64_t begin, int64_t end) {
      return static_cast<const CpuElementwise*>(self)->run_range(begin * DLOP_TILE_STEP,
                                                                 end * DLOP_TILE_STEP);
    };
    const DlopStatus status = launch.parallel_ranges(divide_up(count_, DLOP_TILE_STEP), grain_, body, this);
    if (status != DLOP_OK) fail(status, "its elementwise loop failed");
  }

  // An input's lines are in the cache already, so plain stores to them read nothing more.
  void choose_streamed_outputs() {
    const auto inputs = std::span(tensors_).first(function_.num_inputs);
    for (TiledTensor& output : std::span(tensors_).subspan(function_.num_inputs)) {
      output.streamed =
          output.can_stream() && std::ranges::count(inputs, output.data, &TiledTensor::data) == 0;
    }
  }

  DlopStatus run_range(int64_t begin, int64_t end) const {
    alignas(64) char scratch[kScratchBytes];
    const int64_t bytes = is_f64_ ? 8 : 4;
    const int64_t fits = kScratchBytes / bytes / std::ssize(tensors_) / DLOP_TILE_STEP * DLOP_TILE_STEP;
    const int64_t tile = std::min(fits, streaming_ ? kStreamedTileBytes / bytes : kLongestTile);
    const DlopTileLoop loop = is_f64_ ? function_.loop_f64 : function_.loop_f32;
    const int inputs = function_.num_inputs;
    void* arrays[2 * expr::kMaxOperands];
    const auto own_tile = [&](int i) { return scratch + i * tile * bytes; };

    end = std::min(end, count_);
    if (streaming_) {
      const cpu::StreamFence fence;
      for (; begin + tile <= end; begin += tile) {
        for (int i = 0; i < std::ssize(tensors_); ++i) {
          arrays[i] = tensors_[i].streamed ? own_tile(i) : tensors_[i].data + begin * bytes;
          if (!tensors_[i].streamed) cpu::prefetch_ahead(arrays[i], tile * bytes);
        }
        const DlopStatus status = loop(function_.context, arrays, arrays + inputs, attrs_, tile);
        if (status != DLOP_OK) return status;
        for (int i = inputs; i < std::ssize(tensors_); ++i) {
          if (tensors_[i].streamed) cpu::stream(tensors_[i].data + begin * bytes, own_tile(i), tile * bytes);
        }
      }
    }
    while (begin < end) {
      const int64_t whole = (end - begin) / DLOP_TILE_STEP * DLOP_TILE_STEP;
      const int64_t count =
          all_plain_ && whole > 0 ? whole : std::min({tile, end - begin, row_ - begin % row_});
      for (int i = 0; i < std::ssize(tensors_); ++i) {
        arrays[i] = tensors_[i].data != nullptr ? tensors_[i].in_place(begin, count) : nullptr;
        if (arrays[i] != nullptr) continue;
        arrays[i] = own_tile(i);
        if (i < inputs) tensors_[i].gather(begin, count, arrays[i]);
      }
      const int64_t padded = divide_up(count, DLOP_TILE_STEP) * DLOP_TILE_STEP;
      const DlopStatus status = loop(function_.context, arrays, arrays + inputs, attrs_, padded);
      if (status != DLOP_OK) return status;
      for (int i = inputs; i < std::ssize(tensors_); ++i) {
        if (arrays[i] == own_tile(i) && tensors_[i].data != nullptr)
          tensors_[i].scatter(begin, count, arrays[i]);
      }
      begin += count;
    }
    return DLOP_OK;
  }

  const std::optional<cpu::Interpreted> interpreted_;
  const DlopElementwise function_;
  std::vector<TiledTensor> tensors_;
  const int64_t cost_;
  const int64_t grain_;  // in steps of DLOP_TILE_STEP
  // Of the walk in progress.
  bool all_plain_ = false;
  bool streaming_ = false;
  bool is_f64_ = false;
  const double* attrs_ = nullptr;
  int64_t count_ = 0;
  int64_t row_ = 0;  // no tile crosses a multiple of this
};
static_assert(kScratchBytes >= 2 * expr::kMaxOperands * DLOP_TILE_STEP * sizeof(double));

}  // namespace

std::unique_ptr<ElementwisePlan> plan_cpu_elementwise(const DlopElementwise& function) {
  return std::make_unique<CpuElementwise>(function);
}

}  // namespace dlop::impl
