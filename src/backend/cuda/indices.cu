#include "backend/cuda/grid.h"
#include "backend/cuda/operations.h"

namespace dlop::impl::cuda {
namespace {

struct MarkFault {
  DLOP_DEVICE int64_t at(int64_t i) const {
    return wide ? static_cast<const int64_t*>(values)[i] : static_cast<const int32_t*>(values)[i];
  }

  DLOP_DEVICE bool is_faulty(int64_t i) const {
    const int64_t value = at(i);
    if (!is_indptr) return value < 0 || value >= limit;
    if (i == count - 1 && value != limit) return true;
    return i == 0 ? value != 0 : value < at(i - 1) || value > limit;
  }

  DLOP_DEVICE void operator()(int64_t i) const {
    if (is_faulty(i)) atomic_max(from_end, count - i);
  }

  const void* values;
  int64_t count;
  int64_t limit;
  bool wide;
  bool is_indptr;
  unsigned long long* from_end;  // how far the first fault is from the end; 0 if there is none
};

}  // namespace

std::optional<IndexFault> find_index_fault(Backend& backend, Launch& launch, const DLTensor& indices,
                                           int64_t limit, bool is_indptr) {
  const int64_t count = element_count(indices);
  unsigned long long from_end = 0;
  auto* mark = static_cast<unsigned long long*>(launch.workspace(sizeof from_end));
  backend.zero(launch, mark, sizeof from_end);
  for_each(launch, count, MarkFault{indices.data, count, limit, indices.dtype.bits == 64, is_indptr, mark});
  backend.read_back(launch, mark, &from_end, sizeof from_end);
  if (from_end == 0) return std::nullopt;

  const int64_t position = count - static_cast<int64_t>(from_end);
  const auto read = [&](auto value) {
    backend.read_back(launch, static_cast<decltype(value)*>(indices.data) + position, &value, sizeof value);
    return int64_t{value};
  };
  return IndexFault{position, indices.dtype.bits == 64 ? read(int64_t{}) : read(int32_t{})};
}

}  // namespace dlop::impl::cuda
