// The C++ layer's views, and its wrappers of the host's helpers.
#include <dlop/plugin.hpp>

using namespace dlop;

namespace {

// Swaps the two halves of x, and folds its first two dimensions into one with the second outermost.
void views(OpResource& res, Input x, Output swapped, Output folded) {
  const int64_t half = x.size(0) / 2;
  auto part = x.sliced(0, half, 2 * half);
  res.copy(part, swapped.sliced(0, 0, half));
  part = x.sliced(0, 0, half);
  res.copy(part, swapped.sliced(0, half, 2 * half));
  res.copy(res.dense(x.transposed(0, 2)).reshaped({x.size(2), -1}), folded.transposed());
}

void accumulate(OpResource& res, Mutable c, Input a, Input b, Input bias, double alpha, double beta) {
  res.gemm(a, b.transposed(), c, Epilogue{}.alpha(alpha).beta(beta).bias(bias).activation(Activation::tanh));
}

void conv_passes(OpResource& res, Input x, Input w, Input grad_y, Ints stride, Ints padding, Ints dilation,
                 Output y, Output grad_x, Output grad_w, Output grad_bias) {
  const auto window = Window{}.stride(stride).padding(padding).dilation(dilation);
  res.conv(x, w, y, window);
  res.conv_grad_input(grad_y, w, grad_x, window);
  res.conv_grad_weight(grad_y, x, grad_w, window, grad_bias);
}

void silu(OpResource& res, Input x, Input grad_y, Output y, Output grad_x) {
  res.activate(Activation::silu, x, y);
  res.activate_grad(Activation::silu, x, grad_y, grad_x);
}

void total(OpResource& res, Input x, Output y) {
  const auto sum = res.tensor(x.dtype(), {});
  res.sum(x, sum);
  *y.data<double>() = res.read_back(sum.data<float>());
  if (res.stream() || res.extension<int>("no.such.service", 1))
    fail(DLOP_FAILED, "the CPU has a stream or a service");
}

}  // namespace

DLOP_LIBRARY(authoring_helpers, lib) {
  lib.def("views(x: T[A, B, C]) -> (swapped: T[A, B, C], folded: T[A * B, C]) where A % 2 == 0")
      .compute<views>(any_device)
      .strided();
  lib.def("accumulate(c: mut T[M, N], a: T[M, K], b: T[N, K], bias: T[N], alpha: float, beta: float) -> ()")
      .compute<accumulate>(any_device);
  lib.def(
         "conv_passes(x: T[*X], w: T[O, *W], grad_y: T[*Y], stride: int[], padding: int[], dilation: int[])"
         " -> (y: T[*Y], grad_x: T[*X], grad_w: T[O, *W], grad_bias: T[O])")
      .compute<conv_passes>(any_device);
  lib.def("silu(x: T[...], grad_y: T[...]) -> (y: T[...], grad_x: T[...])").compute<silu>(any_device);
  lib.def("total(x: f32[*S]) -> (y: f64[])").compute<total>().synchronizes();
}
