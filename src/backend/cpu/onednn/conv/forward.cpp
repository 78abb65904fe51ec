// The forward pass goes piece by piece on the launch's threads, and oneDNN convolves each piece on one, with
// channels last. So a change of layout or dtype, and the activation, meet a piece while it is in the cache.
#include <atomic>
#include <cstring>

#include "backend/cpu/onednn/conv/describe.h"
#include "backend/cpu/onednn/conv/pieces.h"
#include "backend/cpu/onednn/elements.h"

namespace dlop::impl::cpu {
namespace {

// Each image as a matrix with a row for each place and a column for each channel.
Matrices images_of(const DLTensor& tensor) {
  const int64_t channels = tensor.shape[1];
  const int64_t places = element_count(tensor) / tensor.shape[0] / channels;
  const bool last = tensor.strides[1] == 1 || channels == 1;
  return {tensor.data, tensor.dtype,      tensor.shape[0],     places,
          channels,    places * channels, last ? channels : 1, last ? 1 : places};
}

// One piece as a convolution of its own. It has no data.
struct PieceShape {
  PieceShape(const DlopConv& whole, const Pieces& pieces)
      : x(*whole.x), w(*whole.w), y(*whole.y), conv(whole) {
    x.shape[0] = y.shape[0] = pieces.images;
    w.shape[0] = y.shape[1] = pieces.filters;
    x.shape[2] = pieces.input_lines;
    y.shape[2] = pieces.lines;
    if (pieces.bands > 1) conv.padding[0] = 0;
    conv.x = &x;
    conv.w = &w;
    conv.y = &y;
  }

  View x;
  View w;
  View y;
  DlopConv conv;
};

class ForwardPass final : public ConvPass {
 public:
  ForwardPass(int threads, const DlopConv& conv, Instructions has) : pieces_(Pieces::choose(conv, threads)) {
    const PieceShape piece(conv, pieces_);
    const bool wide_y = !may_round_before(conv.activation, conv.y->dtype);
    const auto [dtype, convolution] = ConvPrimitive::make(piece.conv, has, true, wide_y);
    x_ = images_of(piece.x).dense_like(nullptr, dtype);
    y_ = images_of(piece.y).dense_like(nullptr, wide_y ? kF32 : dtype);
    const Primitive reorder = make_reorder(given_layout(piece.w, dtype, conv.groups), convolution.layout(1));
    for (int64_t i = 0; i < std::min<int64_t>(threads, pieces_.count()); ++i)
      workers_.push_back({convolution.twin(), reorder.twin()});
    slice_bytes_ = static_cast<int64_t>(Arranged::part_bytes(convolution.layout(1)));
    y_offset_ = bytes_of(x_);
    scratchpad_offset_ = y_offset_ + bytes_of(y_);
    const size_t scratchpad = std::max(convolution.scratchpad_bytes(), reorder.scratchpad_bytes());
    worker_bytes_ = scratchpad_offset_ + round_up(static_cast<int64_t>(scratchpad), 64);
  }

  bool run(Launch& launch, const DlopConv& conv) override {
    memory_ = static_cast<char*>(launch.scratch(kU8, {{std::ssize(workers_), worker_bytes_}}).data);
    char* weights = arranged_weights(launch, *conv.w);
    const Matrices bias = conv.bias != nullptr ? typed(launch, *conv.bias) : Matrices{};
    const Matrices x = images_of(*conv.x);
    const Matrices y = images_of(*conv.y);
    const int64_t x_line = x.rows / conv.x->shape[2];
    const int64_t y_line = y.rows / conv.y->shape[2];
    std::atomic<bool> sound = true;
    share(launch, pieces_.count(), [&](Worker& worker, char* memory, int64_t index) {
      const int64_t line = index % pieces_.bands * pieces_.lines;
      const int64_t image = index / pieces_.bands % pieces_.stacks * pieces_.images;
      const int64_t slice = index / pieces_.bands / pieces_.stacks;
      const int64_t filter = slice * pieces_.filters;
      const int64_t input_line = pieces_.bands > 1 ? line * conv.stride[0] - conv.padding[0] : 0;
      const Matrices target = y.some(image, pieces_.images).part(line * y_line, filter, y_.rows, y_.columns);
      const Matrices result = lies_as(target, y_) ? target : y_.dense_like(memory + y_offset_, y_.dtype);
      const dnnl_status_t status = worker.convolution.try_run(
          memory + scratchpad_offset_,
          {input_of(x.some(image, pieces_.images), input_line * x_line, memory),
           weights + slice * slice_bytes_, result.data, conv.bias != nullptr ? bias.at(0, filter) : nullptr});
      if (x_.dtype != kF32 && has_nan(y_.dtype, result.data, y_.batches * y_.batch_stride)) sound = false;
      for (int64_t i = 0; i < target.batches; ++i)
        deliver(result.matrix(i).part(0, 0, target.rows, target.columns), target.matrix(i), conv.activation);
      return status;
    });
    return sound;
  }

 private:
  struct Worker {
    Primitive convolution;
    Primitive reorder;  // of a slice of the weights
  };

  static int64_t bytes_of(const Matrices& piece) {
    return round_up(piece.batches * piece.batch_stride * element_bytes(piece.dtype), 64);
  }

  // Whether oneDNN can work on a part of a tensor where it lies.
  static bool lies_as(const Matrices& part, const Matrices& piece) {
    return part.dtype == piece.dtype && part.batches == piece.batches && part.rows == piece.rows &&
           part.has_dense_rows() && part.row_stride == piece.row_stride;
  }

  // Calls `task(worker, its memory, index)` for each index, with oneDNN kept to the calling thread.
  template <typename Task>
  void share(Launch& launch, int64_t count, const Task& task) {
    const int64_t workers = std::min(count, std::ssize(workers_));
    std::atomic<dnnl_status_t> result = dnnl_success;
    launch.parallel_for(workers, 1, [&](int64_t begin, int64_t end) {
      const TeamScope alone(1);
      for (int64_t index = count * begin / workers; index < count * end / workers; ++index) {
        const dnnl_status_t status = task(workers_[begin], memory_ + begin * worker_bytes_, index);
        if (status != dnnl_success) result = status;
      }
    });
    Primitive::check(result);
  }

  // A tensor with no gaps, in the primitive's dtype.
  Matrices typed(Launch& launch, const DLTensor& tensor) const {
    const Matrices given = Matrices::flat(tensor.data, tensor.dtype, element_count(tensor));
    const Matrices result = tensor.dtype == x_.dtype ? given : given.scratch(launch, x_.dtype);
    transform(launch, given, result);
    return result;
  }

  char* arranged_weights(Launch& launch, const DLTensor& w) {
    const auto arrange = [&](char* to) {
      const Matrices from = typed(launch, w);
      share(launch, pieces_.slices, [&](Worker& worker, char* memory, int64_t slice) {
        const auto used = static_cast<int64_t>(worker.reorder.layout(1).get_size());
        std::memset(to + slice * slice_bytes_ + used, 0, slice_bytes_ - used);
        return worker.reorder.try_run(
            memory + scratchpad_offset_,
            {from.at(0, from.columns / pieces_.slices * slice), to + slice * slice_bytes_});
      });
      return to;
    };
    KeptCopy* kept = launch.kept_copy(w);
    if (kept == nullptr) return arrange(static_cast<char*>(launch.workspace(pieces_.slices * slice_bytes_)));
    return Arranged::in(*kept, workers_[0].reorder.layout(1), pieces_.slices, arrange).memory.data();
  }

  // A piece of x from the place `first` on. Whatever lies outside `images` is zero.
  void* input_of(const Matrices& images, int64_t first, char* memory) const {
    const int64_t begin = std::clamp<int64_t>(first, 0, images.rows);
    const int64_t count = std::clamp<int64_t>(first + x_.rows, 0, images.rows) - begin;
    const Matrices source = images.part(begin, 0, count, x_.columns);
    if (lies_as(source, x_)) return source.data;
    if (count < x_.rows || source.batches < x_.batches) std::memset(memory, 0, y_offset_);
    const Matrices piece = x_.dense_like(memory, x_.dtype);
    for (int64_t i = 0; count > 0 && i < source.batches; ++i)
      copy_matrix(source.matrix(i), piece.matrix(i).part(begin - first, 0, count, x_.columns));
    return memory;
  }

  // It may spoil `result`.
  static void deliver(const Matrices& result, const Matrices& target, DlopActivation activation) {
    if (target.has_dense_rows()) return transform_matrix(result, target, {.activation = activation});
    // A narrower dtype is written over the wider one, which is read ahead of it.
    const Matrices finished = result.dense_like(result.data, target.dtype);
    transform_matrix(result, finished, {.activation = activation});
    copy_matrix(finished, target);
  }

  Pieces pieces_;
  Matrices x_{};  // the layouts of a piece
  Matrices y_{};
  std::vector<Worker> workers_;
  int64_t slice_bytes_ = 0;
  int64_t y_offset_ = 0;  // in a worker's memory, which starts with its piece of x
  int64_t scratchpad_offset_ = 0;
  int64_t worker_bytes_ = 0;
  char* memory_ = nullptr;  // all the workers', during a run
};

}  // namespace

std::unique_ptr<ConvPass> make_forward_pass(int threads, const DlopConv& conv, Instructions has) {
  return while_planning(1, [&] { return std::make_unique<ForwardPass>(threads, conv, has); });
}

}  // namespace dlop::impl::cpu
