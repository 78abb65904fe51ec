// Stands in for CUB's sort, which looks only at the bits that it is told to.
#pragma once

#include <algorithm>
#include <dlop/plugin/cuda.hpp>
#include <numeric>
#include <vector>

namespace cub::DeviceRadixSort {

inline int SortPairs(void* workspace, size_t& bytes, const int64_t* keys, int64_t* sorted_keys,
                     const int64_t* values, int64_t* sorted_values, int64_t count, int first_bit, int end_bit,
                     void* stream) {
  bytes = 1;
  if (workspace == nullptr) return 0;
  simulated::launch(stream, [=] {
    const auto digits = [=](int64_t i) {
      return uint64_t(keys[i]) << (64 - end_bit) >> (64 - end_bit + first_bit);
    };
    std::vector<int64_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return digits(a) < digits(b); });
    for (int64_t i = 0; i < count; ++i) {
      sorted_keys[i] = keys[order[i]];
      sorted_values[i] = values[order[i]];
    }
  });
  return 0;
}

}  // namespace cub::DeviceRadixSort
