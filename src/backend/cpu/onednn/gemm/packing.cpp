#include "backend/cpu/onednn/gemm/packing.h"

#include <cstring>

#include "backend/cpu/onednn/plans.h"

namespace dlop::impl::cpu {
namespace {

// Makes a word of each two neighbours down a column of `from`. The two matrices lie alike, or nearly.
template <typename Element>
void pair_up(const Matrices& from, const Matrices& to) {
  const auto word = [](Element first, Element second) {
    return static_cast<uint16_t>(first) | static_cast<uint32_t>(second) << 16;
  };
  with_isa(allowed_isa(), [=](auto /*bytes*/) {
    const auto* source = static_cast<const Element*>(from.data);
    auto* __restrict target = static_cast<uint32_t*>(to.data);
    const int64_t pairs = from.rows / 2;
    if (from.has_dense_rows()) {
      for (int64_t k = 0; k < pairs; ++k) {
        const Element* row = source + 2 * k * from.row_stride;
        for (int64_t j = 0; j < from.columns; ++j)
          target[k * to.row_stride + j * to.column_stride] = word(row[j], row[j + from.row_stride]);
      }
    } else {
      for (int64_t j = 0; j < from.columns; ++j) {
        const Element* column = source + j * from.column_stride;
        for (int64_t k = 0; k < pairs; ++k)
          target[k * to.row_stride + j * to.column_stride] = word(column[2 * k], column[2 * k + 1]);
      }
    }
    for (int64_t j = 0; pairs < to.rows && j < from.columns; ++j) {
      target[pairs * to.row_stride + j * to.column_stride] =
          word(source[2 * pairs * from.row_stride + j * from.column_stride], 0);
    }
  });
}

// K runs down the columns of both.
void copy_words(const Matrices& from, const Matrices& to) {
  if (!is_8_bit_integer(from.dtype)) return copy_matrix(from, to);
  from.dtype == kI8 ? pair_up<int8_t>(from, to) : pair_up<uint8_t>(from, to);
}

}  // namespace

Matrices pack_rows(const Matrices& a, DLDataType sums, char* memory) {
  if (a.dtype == sums && a.has_dense_rows()) return a;
  const int64_t words = word_count(a.dtype, a.columns);
  const Matrices packed = a.has_dense_rows()
                              ? Matrices::one(memory, sums, a.rows, words, round_up(words, 16))
                              : Matrices::one(memory, sums, words, a.rows, a.rows).transposed();
  copy_words(a.transposed(), packed.transposed());
  return packed;
}

void pack_panels(const Matrices& b, DLDataType sums, int64_t width, char* memory) {
  const int64_t words = word_count(b.dtype, b.rows);
  const int64_t panel_bytes = words * width * element_bytes(sums);
  for (int64_t column = 0; column < b.columns; column += width, memory += panel_bytes) {
    const Matrices part = b.part(0, column, b.rows, width);
    // A kernel reads only the vectors that hold columns.
    if (part.columns * element_bytes(sums) % static_cast<int>(allowed_isa()) != 0)
      std::memset(memory, 0, panel_bytes);
    copy_words(part, Matrices::one(memory, sums, words, part.columns, width));
  }
}

}  // namespace dlop::impl::cpu
