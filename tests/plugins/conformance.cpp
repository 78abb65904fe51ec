// An op for each feature of the signature language. tests/support/conformance has their references.
#include "conformance/shapes.h"
#include "conformance/values.h"

using namespace kernels;

DLOP_LIBRARY(conformance, lib) {
  lib.def("times(a: T[...], b: T[...]) -> (y: T[...]) where T: f32 | bf16")
      .compute<times>()
      .backward("times_backward")
      .tangent("times_tangent");
  lib.def("times_backward(grad_y: T[...], a: T[...], b: T[...]) -> (grad_a: T[...]?, grad_b: T[...]?)")
      .compute<times_backward>()
      .backward("times_backward_backward");
  lib.def("times_tangent(tangent_a: T[...], tangent_b: T[...], a: T[...], b: T[...]) -> (tangent_y: T[...])")
      .compute<times_tangent>();
  lib.def(
         "times_backward_backward(grad_grad_a: T[...], grad_grad_b: T[...], grad_y: T[...], a: T[...], b: "
         "T[...])"
         " -> (grad_grad_y: T[...], grad_a: T[...], grad_b: T[...])")
      .compute<times_second>();
  lib.def("weigh(a: T[..., *S], b: T[*S]) -> (y: T[..., *S])")
      .compute<times>()
      .backward("weigh_backward")
      .tangent("weigh_tangent");
  lib.def(
         "weigh_backward(grad_y: T[..., *S], a: T[..., *S], b: T[*S])"
         " -> (grad_a: T[..., *S]?, grad_b: summed T[*S]?)")
      .compute<times_backward>();
  lib.def(
         "weigh_tangent(tangent_a: T[..., *S], tangent_b: T[*S], a: T[..., *S], b: T[*S]) -> (tangent_y: "
         "T[..., *S])")
      .compute<times_tangent>();
  lib.def("total(x: T[..., N]) -> (y: summed T[N])")
      .compute<total>()
      .backward("total_backward")
      .tangent("total_tangent");
  lib.def("total_backward(grad_y: T[N], x: T[..., N]) -> (grad_x: T[..., N])").compute<total_backward>();
  lib.def("total_tangent(tangent_x: T[..., N]) -> (tangent_y: summed T[N])").compute<total>();
  lib.def("sum_along(x: T[*A, K @ axis, *B], axis: int) -> (y: T[*A, *B]) where len(A) >= 0")
      .compute<sum_along>()
      .backward("sum_along_backward")
      .tangent("sum_along_tangent");
  lib.def(
         "sum_along_backward(grad_y: T[*A, *B], x: T[*A, K @ axis, *B], axis: int) -> (grad_x: T[*A, K, *B])")
      .compute<sum_along_backward>();
  lib.def("sum_along_tangent(tangent_x: T[*A, K @ axis, *B], axis: int) -> (tangent_y: T[*A, *B])")
      .compute<sum_along>();
  lib.def(
         "thin(x: T[..., N], skip: int, stride: int[])"
         " -> (y: T[..., min(N, (N - skip - 1) / max(stride[0], 1) + 1)])"
         " where 0 <= skip < N, N % 2 == 0, stride[0] != 0, len(stride) > 0")
      .compute<thin>()
      .backward("thin_backward")
      .tangent("thin_tangent");
  lib.def("thin_backward(grad_y: T[..., _], x: T[..., N], skip: int, stride: int[]) -> (grad_x: T[..., N])")
      .compute<thin_backward>();
  lib.def(
         "thin_tangent(tangent_x: T[..., N], skip: int, stride: int[]) -> (tangent_y: T[..., min(N, (N - "
         "skip - 1) / max(stride[0], 1) + 1)])")
      .compute<thin>();
  lib.def("twice(x: T[N]) -> (y: ?[?])")
      .compute<twice>()
      .infer<infer_twice>()
      .backward("twice_backward")
      .tangent("twice_tangent");
  lib.def("twice_backward(grad_y: T[2 * N], x: T[N]) -> (grad_x: T[N])").compute<twice_backward>();
  lib.def("twice_tangent(tangent_x: T[N]) -> (tangent_y: T[2 * N])").compute<twice>();
  lib.def("positives(x: T[R, N]) -> (values: T[R, n <= N], index: i32[n])")
      .compute<positives>()
      .backward("positives_backward")
      .tangent("positives_tangent");
  lib.def("positives_backward(grad_values: T[R, M], index: i32[M], x: T[R, N]) -> (grad_x: T[R, N])")
      .compute<positives_backward>();
  lib.def("positives_tangent(tangent_x: T[R, N], index: i32[M]) -> (tangent_values: T[R, M])")
      .compute<columns>();
  lib.def("head(x: T[N, *D], n: int) -> (y: T[n, *D]) where 0 <= n <= N")
      .compute<head>()
      .backward("head_backward")
      .tangent("head_tangent");
  lib.def("head_backward(grad_y: T[n, *D], x: T[N, *D], n: int) -> (grad_x: T[N, *D])")
      .compute<head_backward>();
  lib.def("head_tangent(tangent_x: T[N, *D], n: int) -> (tangent_y: T[n, *D])").compute<head>();
  lib.def("by_column(x: T[*S]) -> (y: T[*S] like x)")
      .compute<number_innermost<-1>>()
      .backward("by_column_backward")
      .tangent("by_column_tangent");
  lib.def("by_column_backward(grad_y: T[*S]) -> (grad_x: T[*S] like grad_y)").compute<number_innermost<-1>>();
  lib.def("by_column_tangent(tangent_x: T[*S]) -> (tangent_y: T[*S] like tangent_x)")
      .compute<number_innermost<-1>>();
  lib.def("by_channel(x: T[N, C, H, W] channels_last) -> (y: T[N, C, H, W] order(0, 2, 3, 1))")
      .compute<number_innermost<1>>()
      .backward("by_channel_backward")
      .tangent("by_channel_tangent");
  lib.def(
         "by_channel_backward(grad_y: T[N, C, H, W] channels_last) -> (grad_x: T[N, C, H, W] order(0, 2, 3, "
         "1))")
      .compute<number_innermost<1>>();
  lib.def(
         "by_channel_tangent(tangent_x: T[N, C, H, W] channels_last) -> (tangent_y: T[N, C, H, W] order(0, "
         "2, 3, 1))")
      .compute<number_innermost<1>>();

  lib.def("extend(x: T[N], extra: T[M]?) -> (y: T[N], rest: T[M]?)")
      .compute<extend>()
      .backward("extend_backward")
      .tangent("extend_tangent");
  lib.def(
         "extend_backward(grad_y: T[N], grad_rest: T[M]?, extra: T[M]?) -> (grad_x: T[N], grad_extra: T[M]?)")
      .compute<extend_backward>();
  lib.def("extend_tangent(tangent_x: T[N], tangent_extra: T[M]?) -> (tangent_y: T[N], tangent_rest: T[M]?)")
      .compute<extend>();
  lib.def("concat(xs: T[*A, each N @ axis, *B]+, axis: int = 0) -> (y: T[*A, sum(N), *B])")
      .compute<concat>()
      .backward("concat_backward")
      .tangent("concat_tangent");
  lib.def(
         "concat_backward(grad_y: T[*A, sum(N), *B], xs: T[*A, each N @ axis, *B]+, axis: int)"
         " -> (grad_xs: T[*A, N, *B]+)")
      .compute<concat_backward>();
  lib.def(
         "concat_tangent(tangent_xs: T[*A, each N @ axis, *B]+, axis: int) -> (tangent_y: T[*A, sum(N), *B])")
      .compute<concat>();
  lib.def("numbered(xs: T[..., each N]+) -> (ys: T[..., N]+)")
      .compute<numbered>()
      .backward("numbered_backward")
      .tangent("numbered_tangent");
  lib.def("numbered_backward(grad_ys: T[..., each N]+) -> (grad_xs: T[..., N]+)").compute<numbered>();
  lib.def("numbered_tangent(tangent_xs: T[..., each N]+) -> (tangent_ys: T[..., N]+)").compute<numbered>();
  lib.def("products(xs: T[each *S]+, ws: T[each *S]+) -> (ys: T[*S]+)")
      .compute<products>()
      .backward("products_backward")
      .tangent("products_tangent");
  lib.def(
         "products_backward(grad_ys: T[each *S]+, xs: T[each *S]+, ws: T[each *S]+) -> (grad_xs: T[*S]+, "
         "grad_ws: T[*S]+)")
      .compute<products_backward>();
  lib.def(
         "products_tangent(tangent_xs: T[each *S]+, tangent_ws: T[each *S]+, xs: T[each *S]+, ws: T[each "
         "*S]+) -> (tangent_ys: T[*S]+)")
      .compute<products_tangent>();
  lib.def("sum_all(xs: f32[each *S]*) -> (y: f32[])")
      .compute<sum_all>()
      .backward("sum_all_backward")
      .tangent("sum_all_tangent");
  lib.def("sum_all_backward(grad_y: f32[], xs: f32[each *S]*) -> (grad_xs: f32[*S]+)")
      .compute<sum_all_backward>();
  lib.def("sum_all_tangent(tangent_xs: f32[each *S]*) -> (tangent_y: f32[])").compute<sum_all>();
  lib.def("split(x: T[..., N], sizes: int[]) -> (ys: T[..., sizes]+(len(sizes))) where sum(sizes) == N")
      .compute<split>()
      .backward("split_backward")
      .tangent("split_tangent");
  lib.def("split_backward(grad_ys: T[..., each M]+) -> (grad_x: T[..., sum(M)])").compute<split_backward>();
  lib.def("split_tangent(tangent_x: T[..., N], sizes: int[]) -> (tangent_ys: T[..., sizes]+(len(sizes)))")
      .compute<split>();

  lib.def("mask(a: csr T[M, N], x: T[M, N]) -> (y: T[M, N])")
      .compute<csr_product>()
      .backward("mask_backward")
      .tangent("mask_tangent");
  lib.def("mask(a: row_sparse T[M, N], x: T[M, N]) -> (y: T[M, N])")
      .compute<rows_product>()
      .backward("mask_backward")
      .tangent("mask_tangent");
  lib.def("mask_backward(a: csr T[M, N], grad_y: T[M, N]) -> (grad_x: T[M, N])").compute<csr_product>();
  lib.def("mask_backward(a: row_sparse T[M, N], grad_y: T[M, N]) -> (grad_x: T[M, N])")
      .compute<rows_product>();
  lib.def("mask_tangent(a: csr T[M, N], tangent_x: T[M, N]) -> (tangent_y: T[M, N])").compute<csr_product>();
  lib.def("mask_tangent(a: row_sparse T[M, N], tangent_x: T[M, N]) -> (tangent_y: T[M, N])")
      .compute<rows_product>();
  lib.def("either(a: csr T[M, N], x: T[M, N]) -> (y: T[M, N])")
      .compute<csr_product>()
      .backward("either_backward")
      .tangent("either_tangent");
  lib.def("either(a: T[M, N], x: T[M, N]) -> (y: T[M, N])")
      .compute<times>()
      .backward("either_backward")
      .tangent("either_tangent");
  lib.def("either_backward(a: csr T[M, N], grad_y: T[M, N]) -> (grad_x: T[M, N])").compute<csr_product>();
  lib.def("either_backward(a: T[M, N], grad_y: T[M, N]) -> (grad_x: T[M, N])").compute<times>();
  lib.def("either_tangent(a: csr T[M, N], tangent_x: T[M, N]) -> (tangent_y: T[M, N])")
      .compute<csr_product>();
  lib.def("either_tangent(a: T[M, N], tangent_x: T[M, N]) -> (tangent_y: T[M, N])").compute<times>();
  lib.def("diagonal(x: T[N]) -> (y: csr T[N, N])").compute<diagonal>();
  lib.def("lookup(w: T[V, D], index: i32[N]) -> (y: T[N, D])")
      .compute<lookup>()
      .backward("lookup_backward")
      .tangent("lookup_tangent");
  lib.def("lookup_backward(grad_y: T[N, D], w: T[V, D], index: i32[N]) -> (grad_w: row_sparse T[V, D])")
      .compute<lookup_backward>();
  lib.def("lookup_tangent(tangent_w: T[V, D], index: i32[N]) -> (tangent_y: T[N, D])").compute<lookup>();

  lib.def("accumulate(sum: mut T[..., N], x: T[..., N]) -> ()").compute<accumulate>();
  lib.def("remember(state: mut T[N], x: T[N]) -> (y: T[N])")
      .compute<remember>()
      .backward("remember_backward")
      .tangent("remember_tangent");
  lib.def("remember_backward(grad_y: T[N], state: T[N]) -> (grad_x: T[N])").compute<times>();
  lib.def("remember_tangent(tangent_x: T[N], state: T[N]) -> (tangent_y: T[N], tangent_new_state: T[N])")
      .compute<remember_tangent>();
  lib.def("sgd(ws: mut f32[each *S]+, gs: f32[each *S]+, lr: float) -> ()").compute<sgd>();
  lib.def("grow(x: mut T[...], w: T[...]) -> ()")
      .compute<grow>()
      .backward("grow_backward")
      .tangent("grow_tangent");
  lib.def(
         "grow_backward(grad_new_x: T[...], new_x: T[...], x: T[...], w: T[...]) -> (grad_x: T[...], grad_w: "
         "T[...])")
      .compute<grow_backward>();
  lib.def(
         "grow_tangent(tangent_x: T[...], tangent_w: T[...], new_x: T[...], x: T[...], w: T[...]) -> "
         "(tangent_new_x: T[...])")
      .compute<grow_tangent>();
  lib.def("negate(x: T[...]) -> (y: T[...] reuses x)")
      .compute<negate>()
      .backward("negate_backward")
      .tangent("negate_tangent");
  lib.def("negate_backward(grad_y: T[...]) -> (grad_x: T[...] reuses grad_y)").compute<negate>();
  lib.def("negate_tangent(tangent_x: T[...]) -> (tangent_y: T[...] reuses tangent_x)")
      .compute<negate>()
      .tangent("negate_tangent_tangent");
  lib.def("negate_tangent_tangent(tangent_tangent_x: T[...]) -> (tangent_tangent_y: T[...])")
      .compute<negate>();
  lib.def("flatten(x: T[*S]) -> (y: T[prod(S)] views x)")
      .backward("flatten_backward")
      .tangent("flatten_tangent");
  lib.def("flatten_backward(grad_y: T[prod(S)], x: T[*S]) -> (grad_x: T[*S] views grad_y)");
  lib.def("flatten_tangent(tangent_x: T[*S]) -> (tangent_y: T[prod(S)] views tangent_x)");
  lib.def("observe(x: f32[...]) -> ()").compute<observe>();
  lib.def("observe_zero() -> ()").compute<observe_zero>();
  lib.def("observed() -> (count: i32[])").compute<observed>();
  lib.def("noisy(x: T[...]) -> (y: T[...])")
      .compute<noisy>()
      .draws(1)
      .backward("noisy_backward")
      .tangent("noisy_tangent");
  lib.def("noisy_backward(grad_y: T[...]) -> (grad_x: T[...])").compute<noisy>().draws(1);
  lib.def("noisy_tangent(tangent_x: T[...]) -> (tangent_y: T[...])").compute<noisy>().draws(1);

  lib.def("cast(x: T[...], to: dtype = f32) -> (y: to[...]) where to: f16 | f32")
      .compute<cast>()
      .backward("cast_backward")
      .tangent("cast_tangent");
  lib.def("cast_backward(grad_y: to[...], x: T[...], to: dtype) -> (grad_x: T[...])")
      .compute<cast_backward>();
  lib.def("cast_tangent(tangent_x: T[...], to: dtype) -> (tangent_y: to[...])").compute<cast>();
  lib.def("ramp(shape: int[]) -> (y: f32[*shape])").compute<ramp>();
  lib.def("masked(x: i32[...], keep: B[...]) -> (y: i32[...]) where B: bool").compute<masked>();
  lib.def("rotate(a: c64[...], b: c64[...]) -> (y: c64[...])")
      .compute<rotate>()
      .backward("rotate_backward")
      .tangent("rotate_tangent");
  lib.def(
         "rotate_backward(grad_y: c64[...], a: c64[...], b: c64[...]) -> (grad_a: c64[...], grad_b: "
         "c64[...])")
      .compute<rotate_backward>();
  lib.def(
         "rotate_tangent(tangent_a: c64[...], tangent_b: c64[...], a: c64[...], b: c64[...]) -> (tangent_y: "
         "c64[...])")
      .compute<rotate_tangent>();
#define SETTINGS                                                                                  \
  "count: int, gain: float, flip: bool, mode: str, ints: int[], floats: float[], bools: bool[], " \
  "words: str[], bias: float = 0.25"
  lib.def("tuned(x: T[...], " SETTINGS ") -> (y: T[...]) where mode: \"up\" | \"down\", 0 <= gain <= 1")
      .compute<tuned>()
      .backward("tuned_backward")
      .tangent("tuned_tangent");
  lib.def("tuned_backward(grad_y: T[...], " SETTINGS ") -> (grad_x: T[...])").compute<tuned>();
  lib.def("tuned_tangent(tangent_x: T[...], " SETTINGS ") -> (tangent_y: T[...])").compute<tuned>();
  lib.def("decay(x: T[...], step: int, lr: float) -> (y: T[...]) where step >= 1")
      .compute<decay>()
      .backward("decay_backward")
      .tangent("decay_tangent");
  lib.def("decay_backward(grad_y: T[...], step: int, lr: float) -> (grad_x: T[...]) where step >= 1")
      .compute<decay>();
  lib.def("decay_tangent(tangent_x: T[...], step: int, lr: float) -> (tangent_y: T[...]) where step >= 1")
      .compute<decay>();
  lib.def("band(x: T[...], lo: float? = None, hi: float? = 0.777) -> (y: T[...]) where hi >= 0")
      .compute<band>()
      .backward("band_backward")
      .tangent("band_tangent");
  lib.def("band_backward(grad_y: T[...], x: T[...], lo: float?, hi: float?) -> (grad_x: T[...])")
      .compute<gate>();
  lib.def("band_tangent(tangent_x: T[...], x: T[...], lo: float?, hi: float?) -> (tangent_y: T[...])")
      .compute<gate>();
  lib.def("packed(x: T[..., K], w: T[K]) -> (y: T[..., K])")
      .compute<packed>()
      .backward("packed_backward")
      .tangent("packed_tangent");
  lib.def("packed_backward(grad_y: T[..., K], w: T[K]) -> (grad_x: T[..., K])").compute<packed>();
  lib.def("packed_tangent(tangent_x: T[..., K], w: T[K]) -> (tangent_y: T[..., K])").compute<packed>();
  lib.def(
         "linear(x: T[..., K], w: T[N, K], bias: T[N]?) -> (y: T[..., N])"
         " where T: f32 | bf16, autocast T, shard N, shard K once bias")
      .compute<linear>()
      .backward("linear_backward")
      .tangent("linear_tangent");
  lib.def(
         "linear_backward(grad_y: T[..., N], x: T[..., K], w: T[N, K])"
         " -> (grad_x: T[..., K], grad_w: summed T[N, K], grad_bias: summed T[N]?)"
         " where shard N, shard K once grad_bias")
      .compute<linear_backward>();
  lib.def(
         "linear_tangent(tangent_x: T[..., K], tangent_w: T[N, K], tangent_bias: T[N]?, x: T[..., K], w: "
         "T[N, K]) -> (tangent_y: T[..., N]) where shard N, shard K once tangent_bias")
      .compute<linear_tangent>();

  lib.def("opaque(x: T[...]) -> (y: T[...])").compute<negate>();
  lib.def("scale(x: T[...], w: T[...]) -> (y: T[...])")
      .compute<times>()
      .backward("scale_backward")
      .tangent("scale_tangent");
  lib.def("scale_backward(grad_y: T[...], w: T[...]) -> (grad_x: T[...])").compute<times>();
  lib.def("scale_tangent(tangent_x: T[...], w: T[...]) -> (tangent_y: T[...])").compute<times>();
  lib.def("sine(x: T[...]) -> (y: T[...], slope: saved T[...])")
      .compute<sine>()
      .backward("sine_backward")
      .tangent("sine_tangent");
  lib.def("sine_backward(grad_y: T[...], slope: T[...]) -> (grad_x: T[...])")
      .compute<times>()
      .backward("sine_backward_backward");
  lib.def("sine_tangent(tangent_x: T[...], slope: T[...]) -> (tangent_y: T[...])").compute<times>();
  lib.def(
         "sine_backward_backward(grad_grad_x: T[...], grad_y: T[...], slope: T[...])"
         " -> (grad_grad_y: T[...]?, grad_slope: T[...]?)")
      .compute<times_backward>();
  lib.def("dot(x: T[N], w: T[N]) -> (y: T[], early_x: saved T[N]? for x, early_w: saved T[N]? for w)")
      .compute<dot>()
      .backward("dot_backward")
      .tangent("dot_tangent");
  lib.def("dot_backward(grad_y: T[], early_x: T[N]?, early_w: T[M]?) -> (grad_x: T[N]?, grad_w: T[M]?)")
      .compute<dot_backward>();
  lib.def("dot_tangent(tangent_x: T[N], tangent_w: T[N], x: T[N], w: T[N]) -> (tangent_y: T[])")
      .compute<dot_tangent>();
  lib.def("reverse_only(x: T[...]) -> (y: T[...])").compute<negate>().backward("reverse_only_backward");
  lib.def("reverse_only_backward(grad_y: T[...]) -> (grad_x: T[...])").compute<negate>();

  // It has a Hessian in each order of the two modes.
  lib.def("exp(x: T[...]) -> (y: T[...])")
      .compute<exponential>()
      .backward("exp_backward")
      .tangent("exp_tangent");
  lib.def("exp_backward(grad_y: T[...], x: T[...]) -> (grad_x: T[...])")
      .compute<times_exponential>()
      .backward("exp_backward_backward")
      .tangent("exp_backward_tangent");
  lib.def("exp_tangent(tangent_x: T[...], x: T[...]) -> (tangent_y: T[...])")
      .compute<times_exponential>()
      .backward("exp_tangent_backward");
  lib.def(
         "exp_backward_backward(grad_grad_x: T[...], grad_y: T[...], x: T[...]) -> (grad_grad_y: T[...], "
         "grad_x: T[...])")
      .compute<times_exponential_backward>();
  lib.def(
         "exp_backward_tangent(tangent_grad_y: T[...], tangent_x: T[...], grad_y: T[...], x: T[...]) -> "
         "(tangent_grad_x: T[...])")
      .compute<times_exponential_tangent>();
  lib.def(
         "exp_tangent_backward(grad_tangent_y: T[...], tangent_x: T[...], x: T[...]) -> (grad_tangent_x: "
         "T[...], grad_x: T[...])")
      .compute<times_exponential_backward>();
}
