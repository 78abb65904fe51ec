#pragma once

#include "backend/backend.h"
#include "backend/cpu/loop_nest.h"

namespace dlop::impl::cpu {

inline int64_t round_up(int64_t count, int64_t step) { return divide_up(count, step) * step; }

// A batch of matrices whose rows or columns are dense. Strides are in elements.
struct Matrices {
  static Matrices one(void* data, DLDataType dtype, int64_t rows, int64_t columns, int64_t row_stride) {
    return {data, dtype, 1, rows, columns, 0, row_stride};
  }
  static Matrices flat(void* data, DLDataType dtype, int64_t count) {
    return one(data, dtype, 1, count, count);
  }
  // An operand of a GEMM, as a back end gets it.
  static Matrices of(const DLTensor& tensor) {
    return {tensor.data,     tensor.dtype,      tensor.shape[0],   tensor.shape[1],
            tensor.shape[2], tensor.strides[0], tensor.strides[1], tensor.strides[2]};
  }

  // The same shape, with dense rows and no gaps.
  Matrices dense_like(void* memory, DLDataType type) const {
    return {memory, type, batches, rows, columns, rows * columns, columns};
  }
  Matrices scratch(Launch& launch, DLDataType type) const {
    return dense_like(launch.scratch(type, {{batches, rows, columns}}).data, type);
  }

  char* at(int64_t row, int64_t column) const {
    return static_cast<char*>(data) + (row * row_stride + column * column_stride) * element_bytes(dtype);
  }
  // Up to so many of the matrices, from this one on.
  Matrices some(int64_t first, int64_t most) const {
    Matrices taken = moved(first * batch_stride * element_bytes(dtype));
    taken.batches = std::min(most, batches - first);
    return taken;
  }
  Matrices matrix(int64_t batch) const {
    return moved(batch * batch_stride * element_bytes(dtype)).some(0, 1);
  }
  // The same part of each matrix, which is cut off at its edges.
  Matrices part(int64_t row, int64_t column, int64_t most_rows, int64_t most_columns) const {
    const int64_t height = std::min(most_rows, rows - row);
    const int64_t width = std::min(most_columns, columns - column);
    return {at(row, column), dtype, batches, height, width, batch_stride, row_stride, column_stride};
  }
  // Another tensor with the same layout.
  Matrices moved(int64_t bytes) const {
    Matrices other = *this;
    other.data = std::bit_cast<void*>(std::bit_cast<uintptr_t>(data) + bytes);
    return other;
  }
  Matrices transposed() const {
    return {data, dtype, batches, columns, rows, batch_stride, column_stride, row_stride};
  }
  bool has_dense_rows() const { return column_stride == 1; }

  void* data;
  DLDataType dtype;
  int64_t batches;
  int64_t rows;
  int64_t columns;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t column_stride = 1;
};

// Copies one matrix, on this thread, and transposes it if the two differ in what is dense. They have one
// dtype, or else `to` is f32 and `from` a narrower float, or `to` is i32 and `from` is 8-bit integers.
void copy_matrix(const Matrices& from, const Matrices& to);

}  // namespace dlop::impl::cpu
