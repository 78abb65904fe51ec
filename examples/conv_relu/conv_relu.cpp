// A fused convolution layer and its backward. The host's helpers do the arithmetic, with oneDNN or cuDNN by
// the tensors' device, so there is no CUDA code here and no need for nvcc.
#include <dlop/plugin.hpp>

using dlop::Input, dlop::OptionalInput, dlop::OptionalOutput, dlop::OpResource, dlop::Output;

void conv_relu(OpResource& res, Input x, Input w, OptionalInput bias, int64_t stride, int64_t padding,
               int64_t groups, Output y) {
  const auto window = dlop::Window{}.stride(stride).padding(padding).groups(groups);
  res.conv(x, w, y, window, dlop::Epilogue{}.bias(bias).relu());
}

// Its channels are last if those of y are, so that no helper has to reorder it.
dlop::View<Output> scratch_like(OpResource& res, Input y) {
  if (y.stride(1) != 1) return res.tensor_like(y);
  return res.tensor(y.dtype(), {y.size(0), y.size(2), y.size(3), y.size(1)})
      .transposed(1, 3)
      .transposed(2, 3);
}

void conv_relu_backward(OpResource& res, Input grad_y, Input x, Input w, Input y, int64_t stride,
                        int64_t padding, int64_t groups, OptionalOutput grad_x, OptionalOutput grad_w,
                        OptionalOutput grad_bias) {
  const auto window = dlop::Window{}.stride(stride).padding(padding).groups(groups);
  const auto grad = scratch_like(res, y);
  // ReLU's result is positive just where its argument was, so y gives the slope.
  res.activate_grad(dlop::Activation::relu, y, grad_y, grad);
  if (grad_x) res.conv_grad_input(grad, w, *grad_x, window);
  if (grad_w) {
    res.conv_grad_weight(grad, x, *grad_w, window, grad_bias);
  } else if (grad_bias) {
    res.sum(grad.transposed(1, 3), *grad_bias);
  }
}

DLOP_LIBRARY(conv_relu, lib) {
  lib.def(
         "conv_relu(x: T[N, C, H, W], w: T[O, C / groups, KH, KW], bias: T[O]?,"
         " stride: int = 1, padding: int = 0, groups: int = 1)"
         " -> (y: T[N, O, (H + 2 * padding - KH) / stride + 1, (W + 2 * padding - KW) / stride + 1] like x)"
         " where T: f32 | bf16 | f16 | f64, stride >= 1, padding >= 0, groups >= 1, C % groups == 0,"
         " O % groups == 0, 1 <= KH <= H + 2 * padding, 1 <= KW <= W + 2 * padding, autocast T")
      .doc("relu(conv2d(x, w) + bias). A tensor whose channels are last is used as it lies, with no copy.")
      .compute<conv_relu>(dlop::any_device)
      .strided()
      .backward("conv_relu_backward");

  lib.def(
         "conv_relu_backward(grad_y: T[N, O, P, Q], x: T[N, C, H, W], w: T[O, G, KH, KW], y: T[N, O, P, Q],"
         " stride: int, padding: int, groups: int)"
         " -> (grad_x: T[N, C, H, W]? like x, grad_w: T[O, G, KH, KW]? like w, grad_bias: T[O]?)"
         " where T: f32 | bf16 | f16 | f64")
      .doc("The gradients of conv_relu.")
      .compute<conv_relu_backward>(dlop::any_device)
      .strided();
}
