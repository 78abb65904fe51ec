// The CPU's kernel. It numbers the elements of all the tensors in one sequence, so each thread gets an equal
// share, whether that is many small tensors or a part of a large one.
#pragma once

#include <algorithm>

#include "rule.hpp"

#ifdef DLOP_AVX2
#include <immintrin.h>

// Updates whole blocks, and returns where it stopped. A compiler does not vectorise a square root, since that
// may set errno, so an intrinsic takes it.
template <class T>
DLOP_AVX2 int64_t update_blocks(Rule rule, T* __restrict param, const T* __restrict grad,
                                float* __restrict mean, float* __restrict square, int64_t at, int64_t end) {
  constexpr int kBlock = 16;
  for (; at + kBlock <= end; at += kBlock) {
    alignas(32) float roots[kBlock];
#pragma GCC unroll 1
    for (int i = 0; i < kBlock; ++i) rule.update_moments(grad[at + i], mean[at + i], square[at + i]);
    for (int i = 0; i < kBlock; i += 8)
      _mm256_store_ps(roots + i, _mm256_sqrt_ps(_mm256_loadu_ps(square + at + i)));
#pragma GCC unroll 1
    for (int i = 0; i < kBlock; ++i) param[at + i] = T(rule.new_param(param[at + i], mean[at + i], roots[i]));
  }
  return at;
}
#endif

template <class T>
void update_range(Rule rule, Entry<T> entry, int64_t at, int64_t end) {
#ifdef DLOP_AVX2
  if (dlop_cpu_has_avx2())
    at = update_blocks(rule, entry.param, entry.grad, entry.mean, entry.square, at, end);
#endif
  dlop::vectorized([&] {
    for (; at < end; ++at) rule.update(entry.param[at], entry.grad[at], entry.mean[at], entry.square[at]);
  });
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
