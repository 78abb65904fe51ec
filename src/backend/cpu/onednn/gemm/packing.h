// Copies parts of a and of b into the words that a tile's kernel reads.
#pragma once

#include "backend/cpu/onednn/matrices.h"

namespace dlop::impl::cpu {

// How many words hold so many neighbours along K.
inline int64_t word_count(DLDataType dtype, int64_t depth) {
  return is_8_bit_integer(dtype) ? divide_up(depth, 2) : depth;
}

// Gives the rows of a as words of the dtype `sums`, in `memory` unless they are that already.
Matrices pack_rows(const Matrices& a, DLDataType sums, char* memory);

// Writes panels of `width` columns of b, each word by word along K, with zeros to fill the last vector.
void pack_panels(const Matrices& b, DLDataType sums, int64_t width, char* memory);

}  // namespace dlop::impl::cpu
