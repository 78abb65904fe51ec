// What the CPU's kernels share.
#pragma once

#include <algorithm>
#include <dlop/simd.hpp>

#include "cpu/cpu.hpp"

namespace standard::cpu {

namespace simd = dlop::simd;
using dlop::Row;

// The least work that pays for a thread, in elements of a few passes each.
constexpr int64_t kElementsPerThread = int64_t{1} << 15;

// The fewest rows that are worth a range of their own, with its own totals.
inline int64_t rows_per_total(const Rows& rows, int64_t elements = kElementsPerThread) {
  return std::max<int64_t>(16, divide_up(elements, std::max<int64_t>(rows.width, 1)));
}

// Row number `row` of a dense matrix.
template <class T>
Row<const T> row_at(const void* matrix, int64_t width, int64_t row = 0) {
  return {static_cast<const T*>(matrix) + row * width, width};
}
template <class T>
Row<T> row_at(void* matrix, int64_t width, int64_t row = 0) {
  return {static_cast<T*>(matrix) + row * width, width};
}

template <class To, class From>
void convert(const Row<To>& to, const Row<From>& from) {
  simd::map(to, from, [](const auto& x) { return x; });
}

// For work on integers, which the compiler vectorises. The calls may depend on no other's stores. A body
// captures by value, so that no store can change it.
template <class Body>
void each(int64_t count, const Body& given) {
  dlop::vectorized([&given, count] {
    const Body body = given;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) body(i);
  });
}

}  // namespace standard::cpu
