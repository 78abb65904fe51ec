// The linear layer, and the fusions that are built around its GEMMs.
#include <dlop/plugin/fused_gemm.h>

#include "library.hpp"

namespace standard {
namespace {

using dlop::any_device, dlop::Epilogue;

// What a GEMM does with its product: c = activation(before), where before = alpha * product + addend + bias.
struct Ending {
  OptionalInput bias;
  OptionalInput addend;
  double alpha = 1;
  Activation activation = Activation::none;
  OptionalOutput before;
};

// All but `b` are taken as matrices of rows.
void multiply(OpResource& res, const Input& a, const Input& b, const Output& c, const Ending& then) {
  const auto* service = res.extension<DlopFusedGemmService>(DLOP_FUSED_GEMM, DLOP_FUSED_GEMM_VERSION);
  if (service == nullptr) dlop::fail(DLOP_UNSUPPORTED, "this host cannot run a fused GEMM");
  const auto rows = matrix(a);
  const auto result = matrix(c);
  const auto addend = matrix<Input>(then.addend ? *then.addend : c);
  const auto before = matrix(then.before ? *then.before : c);
  const DlopGemm gemm{sizeof gemm,
                      &rows.dl(),
                      &b.dl(),
                      &result.dl(),
                      then.bias ? &then.bias->dl() : nullptr,
                      then.alpha,
                      then.addend ? 1.0 : 0.0,
                      static_cast<DlopActivation>(then.activation)};
  dlop::check(service->run(res.raw(), &gemm, &addend.dl(), then.before ? &before.dl() : nullptr));
}

void linear(OpResource& res, Input x, Input weight, OptionalInput bias, Output y) {
  res.gemm(matrix(x), weight.transposed(), matrix(y), Epilogue{}.bias(bias));
}

template <Activation Kind>
void linear_activation(OpResource& res, Input x, Input weight, OptionalInput bias, Output y,
                       OptionalOutput before) {
  multiply(res, x, weight.transposed(), y, {.bias = bias, .activation = Kind, .before = before});
}

void linear_add(OpResource& res, Input x, Input weight, OptionalInput bias, Input other, double scale,
                Output y) {
  const auto finish = [&](const OptionalInput& offset) {
    multiply(res, x, weight.transposed(), y, {.bias = offset, .addend = other, .alpha = scale});
  };
  if (!bias || scale == 1) return finish(bias);
  const auto scaled = res.tensor_like(*bias);
  apply(res, scale_function(), {*bias}, {scaled}, scale);
  finish(scaled);
}

void linear_add_in_place(OpResource& res, Input x, Input weight, OptionalInput bias, Mutable other,
                         double scale, Output /*y*/) {
  linear_add(res, x, weight, bias, other, scale, other);
}

void linear_add_backward(OpResource& res, Input grad_y, Input x, Input weight, OptionalInput grad_extra,
                         OptionalOutput grad_x, OptionalOutput grad_weight, OptionalOutput grad_bias) {
  if (grad_bias) sum_rows(res, grad_y, *grad_bias);
  if (grad_x) multiply(res, grad_y, weight, *grad_x, {.addend = grad_extra});
  if (grad_weight) res.gemm(matrix(grad_y).transposed(), matrix(x), *grad_weight);
}

void linear_backward(OpResource& res, Input grad_y, Input x, Input weight, OptionalOutput grad_x,
                     OptionalOutput grad_weight, OptionalOutput grad_bias) {
  linear_add_backward(res, grad_y, x, weight, {}, grad_x, grad_weight, grad_bias);
}

void linear_backward_onto(OpResource& res, Input grad_y, Input x, Input weight, Input grad_extra,
                          OptionalOutput grad_x, OptionalOutput grad_weight, OptionalOutput grad_bias) {
  linear_add_backward(res, grad_y, x, weight, grad_extra, grad_x, grad_weight, grad_bias);
}

template <Activation Kind>
void activation_bias_backward(OpResource& res, Input grad_y, Input kept, Output grad_x,
                              OptionalOutput grad_bias) {
  activation_gradient(res, Kind, grad_y, kept, grad_x, grad_bias);
}

template <Activation Kind>
void activation_linear_backward(OpResource& res, Input grad_y, Input kept, Input x, Input weight,
                                OptionalInput grad_extra, OptionalOutput grad_x, OptionalOutput grad_weight,
                                OptionalOutput grad_bias, Output grad_before) {
  activation_gradient(res, Kind, grad_y, kept, grad_before, grad_bias);
  linear_add_backward(res, grad_before, x, weight, grad_extra, grad_x, grad_weight, {});
}

template <Activation Kind>
void define_activation_fusions(Library& lib, const std::string& name) {
  const bool keeps_output = Kind == Activation::relu;
  lib.def(on_floats("linear_$(x: T[..., K], weight: T[N, K], bias: T[N]?) -> (y: T[..., N], x_2: T[..., N]?)",
                    name.c_str(), "autocast T, shard N")
              .c_str())
      .doc(("linear, then " + name + ", whose input is x_2.").c_str())
      .compute<linear_activation<Kind>>(any_device)
      .fuses(("dlop.linear dlop.bias? dlop." + name).c_str());

  lib.def((name + on_floats("_bias_backward(grad_y: T[..., N], $: T[..., N])"
                            " -> (grad_x: T[..., N] reuses grad_y, grad_bias: summed T[N]?)",
                            keeps_output ? "y" : "x"))
              .c_str())
      .doc(("The gradients of bias and then " + name + ", in one pass.").c_str())
      .compute<activation_bias_backward<Kind>>(any_device)
      .fuses(("dlop." + name + "_backward dlop.bias_backward").c_str());

  lib.def((name +
           on_floats("_linear_backward(grad_y: T[..., N], $: T[..., N], x_1: T[..., K], weight: T[N, K],"
                     " grad_extra: T[..., K]?) -> (grad_x: T[..., K]? reuses grad_extra,"
                     " grad_weight: summed T[N, K]?, grad_bias: summed T[N]?,"
                     " grad_y_1: T[..., N] reuses grad_y)",
                     keeps_output ? "y" : "x_0"))
              .c_str())
      .doc(("The gradients of linear, whose input is x_1, and then " + name + "; grad_x includes grad_extra.")
               .c_str())
      .compute<activation_linear_backward<Kind>>(any_device)
      .fuses(("dlop." + name + "_backward dlop.linear_backward dlop.make_extra_output_backward?").c_str());
}

}  // namespace

void sum_rows(OpResource& res, const Input& grad_y, const Output& grad_bias) {
  kernels_for(res).bias_gradient(res, {rows_of(grad_y), Activation::none, nullptr, nullptr, address(grad_y),
                                       nullptr, address(grad_bias)});
}

void activation_gradient(OpResource& res, Activation kind, const Input& grad_y, const Input& x,
                         const Output& grad_x, const OptionalOutput& grad_bias) {
  const DlopElementwise& function = activation_backward_function(kind);
  if (!grad_bias) return apply(res, function, {x, grad_y}, {grad_x});
  kernels_for(res).bias_gradient(res, {rows_of(grad_y), kind, &function, address(x), address(grad_y),
                                       address(grad_x), address(grad_bias)});
}

void define_linear_ops(Library& lib) {
  lib.def(on_floats("linear(x: T[..., K], weight: T[N, K], bias: T[N]?) -> (y: T[..., N])", "",
                    "autocast T, shard N, shard K once bias")
              .c_str())
      .doc("x @ weight.T + bias.")
      .compute<linear>(any_device)
      .backward("linear_backward")
      .fuses("dlop.linear dlop.bias");
  lib.def(on_floats("linear_backward(grad_y: T[..., N], x: T[..., K], weight: T[N, K])"
                    " -> (grad_x: T[..., K]?, grad_weight: summed T[N, K]?, grad_bias: summed T[N]?)",
                    "", "shard N, shard K once grad_bias")
              .c_str())
      .doc("The gradients of linear.")
      .only_for("x", "grad_weight")
      .compute<linear_backward>(any_device);

  lib.def(on_floats(
              "linear_add(x: T[..., K], weight: T[N, K], bias: T[N]?, other: T[..., N], scale: float = 1)"
              " -> (y: T[..., N] reuses other)",
              "", "autocast T")
              .c_str())
      .doc("scale * linear(x, weight, bias) + other, as one GEMM.")
      .compute<linear_add>(any_device)
      .fuses("dlop.linear dlop.bias? dlop.scale? dlop.add");
  lib.def(on_floats("linear_add_in_place(x: T[..., K], weight: T[N, K], bias: T[N]?, other: mut T[..., N],"
                    " scale: float = 1) -> (y: T[..., N] views other)",
                    "", "autocast T")
              .c_str())
      .doc("Adds scale * linear(x, weight, bias) to other, as one GEMM, and gives other.")
      .compute<linear_add_in_place>(any_device)
      .fuses("dlop.linear dlop.bias? dlop.scale? dlop.add_in_place");
  lib.def(on_floats(
              "linear_add_backward(grad_y: T[..., N], x: T[..., K], weight: T[N, K], grad_extra: T[..., K])"
              " -> (grad_x: T[..., K]? reuses grad_extra, grad_weight: summed T[N, K]?,"
              " grad_bias: summed T[N]?)")
              .c_str())
      .doc("The gradients of linear, with grad_extra added to grad_x by its GEMM.")
      .compute<linear_backward_onto>(any_device)
      .fuses("dlop.linear_backward dlop.make_extra_output_backward");

  define_activation_fusions<Activation::relu>(lib, "relu");
  define_activation_fusions<Activation::gelu>(lib, "gelu");
  define_activation_fusions<Activation::gelu_tanh>(lib, "gelu_tanh");
  define_activation_fusions<Activation::silu>(lib, "silu");
}

}  // namespace standard
