// Matrices of a few elements each, for which plain loops cost less than setting up a kernel.
#include "backend/cpu/narrow_floats.h"
#include "backend/cpu/onednn/gemm/product.h"
#include "backend/cpu/onednn/gemm/workers.h"

namespace dlop::impl::cpu {
namespace {

constexpr int64_t kTaskMatrices = kThreadMemoryBytes / kTinyProduct / sizeof(double);

template <typename Element>
void multiply_each(const Matrices a, const Matrices b, const Matrices sums) {
  using Sum = std::conditional_t<std::is_same_v<Element, double>, double, float>;
  auto* next = static_cast<Sum*>(sums.data);
  for (int64_t batch = 0; batch < sums.batches; ++batch) {
    for (int64_t i = 0; i < a.rows; ++i) {
      const Element* row = static_cast<const Element*>(a.data) + batch * a.batch_stride + i * a.row_stride;
      const Element* column = static_cast<const Element*>(b.data) + batch * b.batch_stride;
      for (int64_t j = 0; j < b.columns; ++j, column += b.column_stride) {
        Sum sum = 0;
#pragma GCC unroll 1
        for (int64_t k = 0; k < a.columns; ++k)
          sum += convert<Sum>(row[k * a.column_stride]) * convert<Sum>(column[k * b.row_stride]);
        *next++ = sum;
      }
    }
  }
}

}  // namespace

void multiply_tiny(Launch& launch, int threads, const Product& product) {
  const int64_t tasks = divide_up(product.c.batches, kTaskMatrices);
  share_tasks(launch, tasks, threads, [&](int64_t task, char* memory) {
    const auto part = [&](const Matrices& all) { return all.some(task * kTaskMatrices, kTaskMatrices); };
    const Matrices sums = part(product.c).dense_like(memory, product.sum_dtype());
    with_float_type(product.a.dtype, [&]<typename Element>(Element) {
      multiply_each<Element>(part(product.a), part(product.b), sums);
    });
    transform_matrix(sums, part(product.c), product.epilogue);
  });
}

}  // namespace dlop::impl::cpu
