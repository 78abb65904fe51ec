// A stable sort on the GPU. It brings repeated indices together, so that one thread can add them up in
// order, with no atomics: results repeat bit for bit.
#pragma once

#include <cub/device/device_radix_sort.cuh>
#include <dlop/plugin/cuda.hpp>

namespace gpu {

// How many of the `count` rising values are less than `value`.
template <class I>
__device__ int64_t count_below(const I* values, int64_t count, int64_t value) {
  int64_t low = 0;
  for (int64_t high = count; low < high;) {
    const int64_t middle = low + (high - low) / 2;
    if (values[middle] < value) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// In workspace.
struct Sorted {
  int64_t count;
  int64_t* keys;    // rising
  int64_t* places;  // where each was before

  __device__ bool starts_run(int64_t i) const { return i == 0 || keys[i] != keys[i - 1]; }
};

// Sorts `key(i)` for i in [0, count). Keys lie in [0, limit).
template <class Key>
Sorted sort(dlop::OpResource& res, int64_t count, int64_t limit, Key key) {
  const Sorted given{count, res.workspace<int64_t>(count), res.workspace<int64_t>(count)};
  if (count == 0) return given;
  dlop::launch(res, count, [=] __device__(int64_t i) {
    given.keys[i] = key(i);
    given.places[i] = i;
  });
  const Sorted sorted{count, res.workspace<int64_t>(count), res.workspace<int64_t>(count)};
  const int bits = 64 - __builtin_clzll((limit - 1) | 1);
  size_t bytes = 0;
  for (const bool measuring : {true, false}) {
    dlop::check_cuda(cub::DeviceRadixSort::SortPairs(measuring ? nullptr : res.workspace<char>(bytes), bytes,
                                                     given.keys, sorted.keys, given.places, sorted.places,
                                                     count, 0, bits, dlop::cuda_stream(res)));
  }
  return sorted;
}

struct Selected {
  int64_t count;
  const int64_t* places;  // rising, in workspace
};

// Those i in [0, count) that are `wanted`. It waits for the device, to learn how many there are.
template <class Wanted>
Selected select(dlop::OpResource& res, int64_t count, Wanted wanted) {
  const Sorted sorted = sort(res, count, 2, [=] __device__(int64_t i) { return wanted(i) ? 0 : 1; });
  int64_t* found = res.workspace<int64_t>(1);
  dlop::launch(res, 1, [=] __device__(int64_t) { *found = count_below(sorted.keys, count, 1); });
  return {res.read_back(found), sorted.places};
}

}  // namespace gpu
