// The CPU's kernel. It numbers the elements of all the tensors in one sequence, so each thread gets an equal
// share, whether that is many small tensors or a part of a large one.
#pragma once

#include <algorithm>
#include <dlop/simd.hpp>

#include "rule.hpp"

template <class T>
void update_range(Rule rule, Entry<T> entry, int64_t begin, int64_t end) {
  const auto part = [&](auto* elements) { return dlop::Elements(elements + begin, end - begin); };
  dlop::simd::update(
      part(entry.param), part(entry.grad), part(entry.mean), part(entry.square),
      [=](auto& param, auto grad, auto& mean, auto& square) { rule.update(param, grad, mean, square); });
}

template <class T>
void update_on_cpu(dlop::OpResource& res, Rule rule, const std::vector<Entry<T>>& entries) {
  int64_t total = 0;
  for (const Entry<T>& entry : entries) total += entry.size;
  res.parallel_for(total, 1 << 14, [&](int64_t begin, int64_t end) {
    for (auto entry = entries.begin(); end > 0; begin -= entry->size, end -= entry->size, ++entry) {
      if (begin < entry->size)
        update_range(rule, *entry, std::max<int64_t>(begin, 0), std::min(end, entry->size));
    }
  });
}
