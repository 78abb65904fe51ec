// The GPU's steps between the products of loss.hpp. loss_cpu.hpp says what each does.
#include <dlop/plugin/cuda.hpp>

#include "loss.hpp"

namespace loss {

struct Gpu {
  // This many threads share a row. Each keeps its own sum through all the blocks, and `finish` joins them.
  static constexpr int kLanes = 128;
  static constexpr int64_t kCachedLogits = 1 << 23;

  template <class Body>
  static void each(OpResource& res, int64_t count, const Body& body) {
    dlop::launch(res, count, body);
  }

  // To refuse a label, the CPU would have to wait for the GPU. `finish` makes its loss NaN instead.
  static void check_labels(Row<const int64_t> /*label*/, int64_t /*words*/, int64_t /*ignore*/) {}

  template <class W>
  static void fold(OpResource& res, Block<W> block, ExpSum<W>* sums, Row<W> picked) {
    dlop::launch(res, picked.size() * kLanes, [=] __device__(int64_t thread) {
      const int64_t token = thread / kLanes;
      const int lane = static_cast<int>(thread % kLanes);
      const int width = static_cast<int>(block.logits.size(1));
      const W* const row = block.logits[token].data();
      ExpSum<W> part;
      for (int i = lane; i < width; i += kLanes) part.top = row[i] > part.top ? row[i] : part.top;
      for (int i = lane; i < width; i += kLanes) part.total += std::exp(row[i] - part.top);
      if (block.first > 0) part.add(sums[thread]);
      sums[thread] = part;
      if (lane == 0 && block.column(token) >= 0) picked[token] = row[block.column(token)];
    });
  }

  template <class T, class W>
  static void differentiate(OpResource& res, Block<W> block, Row<const W> grad_loss, Row<const W> top,
                            Row<const W> log_total, Elements<T, 2> grad) {
    dlop::launch(res, grad.size(0) * grad.size(1), [=] __device__(int64_t thread) {
      const int64_t token = thread / grad.size(1);
      const int64_t column = thread % grad.size(1);
      const W log_softmax = block.logits(token, column) - top[token] - log_total[token];
      const W slope = column == block.column(token) ? std::expm1(log_softmax) : std::exp(log_softmax);
      grad(token, column) = static_cast<T>(block.label[token] == block.ignore ? 0 : grad_loss[token] * slope);
    });
  }
};

void add_gpu_kernels(dlop::OpDef& op, dlop::OpDef& op_backward) {
  op.compute<forward<Gpu>>(dlop::cuda);
  op_backward.compute<backward<Gpu>>(dlop::cuda);
}

}  // namespace loss
