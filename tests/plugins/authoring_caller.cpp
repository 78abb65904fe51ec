// Calls the examples as a framework would, in ways that Python does not offer.
#include <dlop/plugin.hpp>

// Vouches for a weight, truthfully or not.
static void vouch(dlop::OpResource& res, dlop::Input a, dlop::Input w, int64_t identity, int64_t version,
                  dlop::Output y) {
  DlopTensor weight = w.raw();
  if (identity != 0) weight.flags |= DLOP_TENSOR_VOUCHED;
  weight.identity = identity;
  weight.version = version;
  res.call("intgemm.intgemm", {a, dlop::Input(&weight)}, {y});
}

// Asks a layer's backward for only some of its three gradients, and leaves the other buffers alone.
static void some_gradients(dlop::OpResource& res, dlop::Input grad_y, dlop::Input x, dlop::Input w,
                           dlop::Input y, dlop::Mutable grad_x, dlop::Mutable grad_w, dlop::Mutable grad_bias,
                           dlop::Bools wanted) {
  const dlop::OptionalOutput first(grad_x, wanted[0]), second(grad_w, wanted[1]), third(grad_bias, wanted[2]);
  if (w.rank() == 2)
    return res.call("gemm_relu.gemm_relu_backward", {grad_y, x, w, y}, {first, second, third});
  res.call("conv_relu.conv_relu_backward", {grad_y, x, w, y}, {first, second, third},
           {{"stride", 1}, {"padding", 0}, {"groups", 1}});
}

DLOP_LIBRARY(authoring_caller, lib) {
  lib.def(
         "some_gradients(grad_y: T[*Y], x: T[*X], w: T[*W], y: T[*Y],"
         " grad_x: mut T[*X], grad_w: mut T[*W], grad_bias: mut T[N], wanted: bool[]) -> ()")
      .compute<some_gradients>();
  lib.def("vouch(a: i8[M, K], w: i8[K, N], identity: int, version: int) -> (y: i32[M, N])").compute<vouch>();
}
