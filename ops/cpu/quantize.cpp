// A tensor's scale, and then its FP8 copies.
#include "cpu/loops.hpp"
#include "fp8.hpp"

namespace standard::cpu {
namespace {

template <class T>
float greatest_size(OpResource& res, const T* x, int64_t count) {
  const auto of_range = [&](int64_t begin, int64_t end) {
    int32_t found = 0;  // sizes are in the order of their bits
    dlop::vectorized([&] {
      int32_t most = 0;
      for (int64_t i = begin; i < end; ++i) most = std::max(most, same_bits<int32_t>(finite_size(x[i])));
      found = most;
    });
    return found;
  };
  return same_bits<float>(res.parallel_reduce(count, 2 * kElementsPerThread, of_range, std::ranges::max));
}

dlop::View<Output> matrix_at(void* data, DType dtype, int64_t rows, int64_t columns) {
  int64_t shape[] = {rows, columns};
  int64_t strides[] = {columns, 1};
  return dlop::View<Output>(DLTensor{data, {kDLCPU, 0}, 2, dtype, shape, strides, 0});
}

}  // namespace

void quantize(OpResource& res, const Quantization& job) {
  const int64_t count = job.rows.count * job.rows.width;
  visit_quantization(job, [&]<class T, class Format>(T, Format) {
    const T* x = static_cast<const T*>(job.x);
    *job.scale = scale_for(greatest_size(res, x, count), Format::kLimit);
    res.parallel_for(count, kElementsPerThread, [&](int64_t begin, int64_t end) {
      const auto body = [from = x + begin, to = static_cast<uint8_t*>(job.plain) + begin,
                         factor = 1 / *job.scale](int64_t i) {
        to[i] = Format::encode(float(from[i]) * factor);
      };
      each(end - begin, body);
    });
  });
  if (job.transposed == nullptr) return;
  res.copy(matrix_at(job.plain, job.format, job.rows.count, job.rows.width).transposed(),
           matrix_at(job.transposed, job.format, job.rows.width, job.rows.count));
}

}  // namespace standard::cpu
