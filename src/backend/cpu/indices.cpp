#include <algorithm>
#include <atomic>
#include <limits>

#include "backend/cpu/isa.h"
#include "backend/cpu/operations.h"

namespace dlop::impl::cpu {
namespace {

// The first position in [begin, end) that is `faulty`, or `end`. A block is searched only once a pass
// with no branches has found a fault in it.
template <typename Index, typename Faulty>
int64_t find_in_range(int64_t begin, int64_t end, const Faulty faulty) {
  constexpr int64_t kBlock = 4096;
  return with_isa(best_isa(), [=](auto /*bytes*/) {
    for (int64_t block = begin; block < end; block += kBlock) {
      const int64_t stop = std::min(block + kBlock, end);
      Index any = 0;
      for (int64_t i = block; i < stop; ++i) any |= faulty(i) ? Index{-1} : Index{0};
      for (int64_t i = block; any != 0 && i < stop; ++i) {
        if (faulty(i)) return i;
      }
    }
    return end;
  });
}

template <typename Index, typename Faulty>
int64_t find_first(Launch& launch, int64_t first, int64_t count, const Faulty faulty) {
  std::atomic<int64_t> earliest = count;
  launch.parallel_for(count - first, kGrainBytes / sizeof(Index), [&](int64_t begin, int64_t end) {
    const int64_t found = find_in_range<Index>(first + begin, first + end, faulty);
    if (found == first + end) return;
    int64_t known = earliest.load();
    while (found < known && !earliest.compare_exchange_weak(known, found)) {
    }
  });
  return earliest.load();
}

template <typename Index>
std::optional<IndexFault> find_fault(Launch& launch, const Index* values, int64_t count, int64_t limit,
                                     bool is_indptr) {
  const auto highest =
      static_cast<Index>(std::min<int64_t>(is_indptr ? limit : limit - 1, std::numeric_limits<Index>::max()));
  int64_t position = 0;
  if (!is_indptr) {
    position = find_first<Index>(launch, 0, count,
                                 [=](int64_t i) { return (values[i] < 0) | (values[i] > highest); });
  } else if (values[0] == 0) {
    position = find_first<Index>(
        launch, 1, count, [=](int64_t i) { return (values[i] < values[i - 1]) | (values[i] > highest); });
    if (position == count && values[count - 1] != limit) position = count - 1;
  }
  if (position == count) return std::nullopt;
  return IndexFault{position, values[position]};
}

}  // namespace

std::optional<IndexFault> find_index_fault(Launch& launch, const DLTensor& indices, int64_t limit,
                                           bool is_indptr) {
  const int64_t count = element_count(indices);
  return indices.dtype == kI32
             ? find_fault(launch, static_cast<const int32_t*>(indices.data), count, limit, is_indptr)
             : find_fault(launch, static_cast<const int64_t*>(indices.data), count, limit, is_indptr);
}

}  // namespace dlop::impl::cpu
