// Sums in f64, by a tree whose shape depends only on the tensors', so results repeat bit for bit.
#include "backend/cuda/loops.h"
#include "backend/cuda/operations.h"
#include "backend/cuda/scalars.h"

namespace dlop::impl::cuda {
namespace {

constexpr int64_t kEnoughThreads = 1 << 18;
constexpr int64_t kFewestTerms = 32;

// A thread adds every `parts`th term of one output. `to` is [parts, outputs].
struct SumPart {
  DLOP_DEVICE void operator()(uint64_t i) const {
    const uint64_t part = terms_are_neighbours ? i % parts : i / outputs;
    const uint64_t output = terms_are_neighbours ? i / parts : i % outputs;
    const int64_t first = kept.offsets(output).from;
    double total = 0;
    for (uint64_t term = part; term < terms; term += parts) {
      total += load<double>(from_dtype, from, first + summed.offsets(term).from);
    }
    store(to_dtype, to, static_cast<int64_t>(part * outputs + output), total);
  }

  const void* from;
  void* to;
  DLDataType from_dtype;
  DLDataType to_dtype;
  uint64_t outputs;
  uint64_t terms;
  uint64_t parts;
  bool terms_are_neighbours;
  Loops kept;
  Loops summed;
};

}  // namespace

void sum(Launch& launch, const DLTensor& from, const DLTensor& to) {
  LoopNest kept;
  LoopNest summed;
  const View dense(to.data, to.device, to.dtype, shape_of(to));
  for (int i = 0; i < from.ndim; ++i) {
    const bool is_summed = to.shape[i] == 1;
    (is_summed ? summed : kept).add({from.shape[i], from.strides[i], is_summed ? 0 : dense.strides[i]});
  }
  kept.simplify(&Loop::to);
  summed.simplify(&Loop::from);
  const int64_t outputs = kept.count();
  const int64_t terms = summed.count();
  const int64_t parts = std::clamp<int64_t>(kEnoughThreads / outputs, 1, divide_up(terms, kFewestTerms));
  const View target = parts == 1 ? dense : launch.scratch(kF64, {{parts, outputs}});
  for_each(launch, parts * outputs,
           SumPart{from.data, target.data, from.dtype, target.dtype, static_cast<uint64_t>(outputs),
                   static_cast<uint64_t>(terms), static_cast<uint64_t>(parts),
                   std::abs(summed.inner().from) < std::abs(kept.inner().from), Loops(kept), Loops(summed)});
  if (parts > 1) sum(launch, target, View(to.data, to.device, to.dtype, {{1, outputs}}));
}

}  // namespace dlop::impl::cuda
