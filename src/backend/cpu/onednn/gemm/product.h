// dlop's own GEMM, for every dtype. Floats are summed in f32, or f64 if they are that, and 8-bit integers in
// i32 with no saturation on the way. A result does not depend on the number of threads.
#pragma once

#include "backend/cpu/onednn/elements.h"

namespace dlop::impl::cpu {

// c = epilogue(a @ b). All three have one batch size, and c has dense rows.
struct Product {
  static Product of(const DlopGemm& gemm) {
    const void* bias = gemm.bias != nullptr ? gemm.bias->data : nullptr;
    const bool fused = gemm.struct_size == sizeof(FusedGemm);
    const GemmOffsets offsets = fused ? static_cast<const FusedGemm&>(gemm).offsets : GemmOffsets{};
    return {Matrices::of(*gemm.a),
            Matrices::of(*gemm.b),
            Matrices::of(*gemm.c),
            {gemm.alpha, gemm.beta, bias, gemm.activation, offsets}};
  }

  int64_t depth() const { return a.columns; }
  DLDataType sum_dtype() const { return is_8_bit_integer(a.dtype) ? kI32 : a.dtype == kF64 ? kF64 : kF32; }

  Matrices a;
  Matrices b;
  Matrices c;
  Epilogue epilogue;
};

inline constexpr int64_t kMostLanes = 16;

// A product as `few @ large`, which is c, or its transpose if that has fewer rows.
struct Sides {
  explicit Sides(const Product& product)
      : turned(product.c.columns < product.c.rows),
        few(turned ? product.b.transposed() : product.a),
        large(turned ? product.a.transposed() : product.b) {
    // A single column whose elements lie side by side is better seen as a dense one.
    if (large.columns == 1 && large.row_stride == 1) large.column_stride = large.rows;
  }

  bool can_stream() const {
    const int64_t dense = large.has_dense_rows() ? large.columns : large.rows;
    return dense >= kMostLanes && (is_float(large.dtype) || large.dtype == kI8);
  }

  bool turned;
  Matrices few;
  Matrices large;
};

// For sides that can stream, with at most a few dozen rows. It reads the large one once, where it lies.
void multiply_streamed(Launch& launch, int threads, const Product& product);

// For floats, if each product of the batch takes no more than this many multiplications.
inline constexpr int64_t kTinyProduct = 64;
void multiply_tiny(Launch& launch, int threads, const Product& product);

// For any product. `kept` is null, or the place for a packed copy of a b that never changes.
void multiply_packed(Launch& launch, int threads, const Product& product, KeptCopy* kept = nullptr);

}  // namespace dlop::impl::cpu
