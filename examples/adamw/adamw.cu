// The GPU's kernel. One launch takes a table of up to 80 tensors as its argument, so nothing is uploaded and
// the host never waits. Each thread finds its tensor in the table, and updates four neighbouring elements.
#include <dlop/plugin/cuda.hpp>

#include "rule.hpp"

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T values[4];
};

template <class T>
struct Table {
  static constexpr int kCapacity = 80;  // a kernel's arguments must fit in 4 KiB

  Entry<T> entries[kCapacity];
  int64_t first_threads[kCapacity];
  int count;
};

template <class T>
__device__ bool starts_four(const T* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(Four<T>) == 0;
}

template <class T>
__device__ void update_four(Rule rule, Entry<T> entry, int64_t group) {
  const int64_t first = 4 * group;
  if (first + 4 > entry.size || !starts_four(entry.param) || !starts_four(entry.grad) ||
      !starts_four(entry.mean) || !starts_four(entry.square)) {
    for (int64_t i = first; i < first + 4 && i < entry.size; ++i)
      rule.update(entry.param[i], entry.grad[i], entry.mean[i], entry.square[i]);
    return;
  }
  Four<T> param = reinterpret_cast<const Four<T>*>(entry.param)[group];
  const Four<T> grad = reinterpret_cast<const Four<T>*>(entry.grad)[group];
  Four<float> mean = reinterpret_cast<const Four<float>*>(entry.mean)[group];
  Four<float> square = reinterpret_cast<const Four<float>*>(entry.square)[group];
  for (int i = 0; i < 4; ++i) rule.update(param.values[i], grad.values[i], mean.values[i], square.values[i]);
  reinterpret_cast<Four<T>*>(entry.param)[group] = param;
  reinterpret_cast<Four<float>*>(entry.mean)[group] = mean;
  reinterpret_cast<Four<float>*>(entry.square)[group] = square;
}

template <class T>
void update_on_gpu(dlop::OpResource& res, Rule rule, const std::vector<Entry<T>>& entries) {
  for (auto next = entries.begin(); next != entries.end();) {
    Table<T> table{};
    int64_t threads = 0;
    for (; table.count < Table<T>::kCapacity && next != entries.end(); ++table.count, ++next) {
      table.entries[table.count] = *next;
      table.first_threads[table.count] = threads;
      threads += (next->size + 127) / 128 * 32;  // whole warps, so that a warp reads one row of the table
    }
    dlop::launch(res, threads, [=] __device__(int64_t thread) {
      int row = 0;
      for (int end = table.count; end - row > 1;) {
        const int middle = (row + end) / 2;
        (table.first_threads[middle] <= thread ? row : end) = middle;
      }
      update_four(rule, table.entries[row], thread - table.first_threads[row]);
    });
  }
}

template void update_on_gpu(dlop::OpResource&, Rule, const std::vector<Entry<float>>&);
template void update_on_gpu(dlop::OpResource&, Rule, const std::vector<Entry<dlop::bf16>>&);
