#include "backend/cpu/onednn/paths.h"

#include "backend/cpu/onednn/gemm/product.h"

namespace dlop::impl::cpu {
namespace {

bool onednn_has_faster_products(const Product& product, Instructions has) {
  const DLDataType dtype = product.a.dtype;
  // It may pass integer sums through f32, so an i32 result is never left to it.
  if (is_8_bit_integer(dtype)) return has.vnni && product.c.dtype == kF32;
  return (dtype == kBf16 && has.bf16) || (dtype == kF16 && has.amx_f16);
}

int64_t trusted_depth(const Product& product) {
  // With an odd K, the 16-bit kernels read one element past each row.
  if (!is_8_bit_integer(product.a.dtype)) return round_up(product.depth(), 2);
  // The 8-bit kernels rearrange the last rows of a b that is stored as [K, N] wrongly.
  return product.b.has_dense_rows() ? round_up(product.depth(), 64) : product.depth();
}

bool is_ordinary(const DlopConv& conv, int axis) {
  const int64_t size = conv.x->shape[2 + axis];
  const int64_t reach = reach_of(conv, axis);
  return reach <= size && conv.stride[axis] <= size && 2 * conv.padding[axis] <= reach;
}

}  // namespace

GemmPath choose_gemm_path(const DlopGemm& gemm, Instructions has) {
  const Product product = Product::of(gemm);
  const bool onednn = onednn_has_faster_products(product, has);
  // Streaming saves a pass over the large operand, which pays while the arithmetic costs little more than
  // that.
  const int64_t most = !onednn ? 16 : has.amx || is_8_bit_integer(product.a.dtype) ? 4 : 8;
  const Sides sides(product);
  if (sides.few.rows <= most && sides.can_stream()) return {GemmCode::kStreamed, product.depth()};
  return onednn ? GemmPath{GemmCode::kOneDnn, trusted_depth(product)}
                : GemmPath{GemmCode::kPacked, product.depth()};
}

DLDataType choose_conv_dtype(const DlopConv& conv, Instructions has) {
  const DLDataType dtype = conv.x->dtype;
  bool native = (dtype == kBf16 && has.bf16) || (dtype == kF16 && has.f16);
  for (int axis = 0; axis < conv.x->ndim - 2; ++axis) native = native && is_ordinary(conv, axis);
  return native ? dtype : kF32;
}

}  // namespace dlop::impl::cpu
