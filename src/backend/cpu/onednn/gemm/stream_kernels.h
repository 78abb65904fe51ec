// The kernels of a streamed product, which add a few rows times a part of a large matrix to their sums.
#pragma once

#include "backend/cpu/isa.h"
#include "backend/cpu/onednn/matrices.h"

namespace dlop::impl::cpu {

// A kernel takes up to this many rows at once.
constexpr int64_t stream_rows(Isa isa) { return isa == Isa::kAvx512 ? 8 : 4; }
// Each row of the sums has room for this many bytes past its end.
inline constexpr int64_t kSumsMargin = 128;

// sums += few @ large. `few` and `sums` have dense, aligned rows of the sums' dtype. Their number is 1, 2, 4
// or a multiple of `stream_rows`. What is dense in `large` is at least a vector long.
void add_streamed(const Matrices& few, const Matrices& large, const Matrices& sums);

}  // namespace dlop::impl::cpu
