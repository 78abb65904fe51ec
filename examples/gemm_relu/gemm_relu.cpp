// A fused linear layer and its backward. The host's helpers do the arithmetic on the tensors' own
// device, so there is no CUDA code here and no need for nvcc.
#include <dlop/plugin.hpp>

using dlop::Input, dlop::OptionalInput, dlop::OptionalOutput, dlop::OpResource, dlop::Output;

void gemm_relu(OpResource& res, Input a, Input b, OptionalInput bias, Output y) {
  res.gemm(a, b, y, dlop::Epilogue{}.bias(bias).relu());
}

void gemm_relu_backward(OpResource& res, Input grad_y, Input a, Input b, Input y, OptionalOutput grad_a,
                        OptionalOutput grad_b, OptionalOutput grad_bias) {
  // ReLU's result is positive just where its argument was, so y gives the slope.
  const auto grad = res.tensor_like(y);
  res.activate_grad(dlop::Activation::relu, y, grad_y, grad);
  if (grad_a) res.gemm(grad, b.transposed(), *grad_a);
  if (grad_b) res.gemm(a.transposed(), grad, *grad_b);
  if (grad_bias) res.sum(grad, *grad_bias);
}

DLOP_LIBRARY(gemm_relu, lib) {
  lib.def(
         "gemm_relu(a: T[..., M, K], b: T[K, N], bias: T[N]?) -> (y: T[..., M, N])"
         " where T: f32 | bf16 | f16 | f64, autocast T")
      .doc("relu(a @ b + bias). A transposed weight is used as it lies, with no copy.")
      .compute<gemm_relu>(dlop::any_device)
      .strided()
      .backward("gemm_relu_backward");

  lib.def(
         "gemm_relu_backward(grad_y: T[..., M, N], a: T[..., M, K], b: T[K, N], y: T[..., M, N])"
         " -> (grad_a: T[..., M, K]?, grad_b: summed T[K, N]?, grad_bias: summed T[N]?)"
         " where T: f32 | bf16 | f16 | f64")
      .doc("The gradients of gemm_relu.")
      .compute<gemm_relu_backward>(dlop::any_device)
      .strided();
}
