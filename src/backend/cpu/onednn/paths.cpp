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
  // The 8-bit kernels take four elements at a time, where those take two. They also rearrange the last rows
  // of a b that is stored as [K, N] wrongly.
  return round_up(product.depth(), product.b.has_dense_rows() ? 64 : 4);
}

// The entries of axes that a convolution lacks are 1.
bool any_above_one(const int64_t (&per_axis)[3]) { return *std::ranges::max_element(per_axis) > 1; }

bool is_ordinary(const DlopConv& conv) {
  for (int axis = 0; axis < conv.x->ndim - 2; ++axis) {
    const int64_t size = conv.x->shape[2 + axis];
    const int64_t reach = reach_of(conv, axis);
    if (reach > size || conv.stride[axis] > size || 2 * conv.padding[axis] > reach) return false;
  }
  return true;
}

// Streaming saves a pass over the large operand, which pays while the arithmetic costs little more than that.
bool streaming_pays(const Product& product, bool onednn, Instructions has) {
  const Sides sides(product);
  const int64_t most = !onednn ? 16 : has.amx || is_8_bit_integer(product.a.dtype) ? 4 : 8;
  // Each dot product ends with a sum across a vector, which a short one cannot make up for.
  const bool deep_enough = sides.large.has_dense_rows() || product.depth() >= 12 * sides.few.rows;
  return sides.few.rows <= most && deep_enough && sides.can_stream();
}

}  // namespace

GemmPath choose_gemm_path(const DlopGemm& gemm, Instructions has) {
  const Product product = Product::of(gemm);
  const bool onednn = onednn_has_faster_products(product, has);
  if (is_float(product.a.dtype) && product.c.rows * product.c.columns <= kTinyProduct / product.depth())
    return {GemmCode::kTiny, product.depth()};
  if (streaming_pays(product, onednn, has)) return {GemmCode::kStreamed, product.depth()};
  return onednn ? GemmPath{GemmCode::kOneDnn, trusted_depth(product)}
                : GemmPath{GemmCode::kPacked, product.depth()};
}

bool onednn_may_convolve(const DlopConv& conv) {
  if (conv.pass != DLOP_CONV_GRAD_WEIGHT) return true;
  // Even in f32, its weight gradient loses its place where a stride meets a dilation or a deep padding.
  if (any_above_one(conv.stride) && any_above_one(conv.dilation)) return false;
  const auto is_shallow = [&](int axis, int64_t most) {
    return conv.stride[axis] == 1 || conv.padding[axis] <= most;
  };
  if (conv.x->ndim == 5) return is_ordinary(conv) && is_shallow(0, 1) && is_shallow(1, 3);
  return conv.x->ndim == 3 || is_shallow(0, 3);
}

DLDataType choose_conv_dtype(const DlopConv& conv, Instructions has) {
  const DLDataType dtype = conv.x->dtype;
  const bool native = (dtype == kBf16 && has.bf16) || (dtype == kF16 && has.f16);
  // A dilated weight gradient is wrong on wide images whose channels do not fill its vectors.
  const bool dilated_gradient = conv.pass == DLOP_CONV_GRAD_WEIGHT && any_above_one(conv.dilation);
  // Making the code for a wide depthwise kernel may never end.
  const bool wide_depthwise =
      conv.w->shape[1] == 1 && conv.groups > 1 && conv.w->shape[conv.w->ndim - 1] > 13;
  return native && is_ordinary(conv) && !dilated_gradient && !wide_depthwise ? dtype : kF32;
}

}  // namespace dlop::impl::cpu
