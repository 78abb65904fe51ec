// The CPU's versions of the functions of Backend that need no module.
#pragma once

#include "backend/backend.h"

namespace dlop::impl::cpu {

// The least memory that is worth a thread's start.
inline constexpr int64_t kGrainBytes = int64_t{128} << 10;

// For generated ops: the least work that is worth one, in elements times their cost, and the most elements in
// a tile. The first is where a second thread breaks even: near 2^15 elements for relu3, and 2^14 for GELU. To
// measure that again, set it to 1 and run the `threads` part of benchmarks/bench_elementwise.py.
inline constexpr int64_t kWorkPerThread = int64_t{1} << 18;
inline constexpr int64_t kLongestTile = 1024;

void copy(Launch& launch, const DLTensor& from, const DLTensor& to);
void sum(Launch& launch, const DLTensor& from, const DLTensor& to);
std::optional<IndexFault> find_index_fault(Launch& launch, const DLTensor& indices, int64_t limit,
                                           bool is_indptr);

}  // namespace dlop::impl::cpu
