// The linear layer with FP8 operands. cuBLASLt multiplies those only if the summed dimension is innermost in
// both, so the backward takes transposed copies, which are half the size of the bf16 tensors that they
// replace.
#include <dlop/plugin/scaled_gemm.h>

#include "library.hpp"

namespace standard {
namespace {

using dlop::any_device, dlop::dtype_of, dlop::View;

// A matrix whose rows are multiplied by another's, and what one of its units stands for.
struct Factor {
  View<Input> rows;
  const float* scale;
};

// `scale` and `transposed` may be null, if the caller has no use for them.
Factor quantized(OpResource& res, const Input& x, DType format, void* scale, void* transposed) {
  const Rows rows = rows_of(x);
  const auto plain = res.tensor(format, {rows.count, rows.width});
  float* unit = scale != nullptr ? static_cast<float*>(scale) : res.workspace<float>(1);
  kernels_for(res).quantize(res, {rows, format, address(x), address(plain), transposed, unit});
  return {View<Input>(plain.dl()), unit};
}

// c = alpha * a @ b.T + beta * c + bias
void multiply(OpResource& res, const Factor& a, const Factor& b, const Output& c,
              const OptionalInput& bias = {}, double alpha = 1, double beta = 0) {
  const auto* service = res.extension<DlopScaledGemmService>(DLOP_SCALED_GEMM, DLOP_SCALED_GEMM_VERSION);
  if (service == nullptr) dlop::fail(DLOP_UNSUPPORTED, "this host cannot run a scaled GEMM");
  const auto columns = b.rows.transposed();
  const auto result = matrix(c);
  const DlopGemm gemm{
      sizeof gemm, &a.rows.dl(), &columns.dl(),       &result.dl(), bias ? &bias->dl() : nullptr,
      alpha,       beta,         DLOP_ACTIVATION_NONE};
  dlop::check(service->run(res.raw(), &gemm, a.scale, b.scale));
}

// `Saved` is the four outputs for the backward.
template <class... Saved>
struct Forward {
  static void run(OpResource& res, const Input& x, const Input& weight, const OptionalInput& bias,
                  double alpha, double beta, const Output& y, const OptionalOutput& x_transposed,
                  const OptionalOutput& x_scale, const OptionalOutput& weight_transposed,
                  const OptionalOutput& weight_scale) {
    constexpr DType kFormat = dtype_of<dlop::f8e4m3>();
    const Factor rows = quantized(res, x, kFormat, address(x_scale), address(x_transposed));
    const Factor columns = quantized(res, weight, kFormat, address(weight_scale), address(weight_transposed));
    multiply(res, rows, columns, y, bias, alpha, beta);
  }

  static void plain(OpResource& res, Input x, Input weight, OptionalInput bias, Output y, Saved... saved) {
    run(res, x, weight, bias, 1, 0, y, saved...);
  }

  // The bias goes in with `other`, since a GPU's FP8 GEMM cannot be relied on for both a bias and a beta.
  static void then_add(OpResource& res, Input x, Input weight, OptionalInput bias, Input other, double scale,
                       Output y, Saved... saved) {
    if (bias) {
      apply(res, add_scaled_function(), {other, repeated(*bias, other)}, {y}, scale);
    } else {
      copy_unless_same(res, other, y);
    }
    run(res, x, weight, {}, scale, 1, y, saved...);
  }

  static void then_add_in_place(OpResource& res, Input x, Input weight, OptionalInput bias, Mutable other,
                                double scale, Output /*y*/, Saved... saved) {
    then_add(res, x, weight, bias, other, scale, other, saved...);
  }
};

void add_backward(OpResource& res, Input grad_y, Input x_transposed, Input x_scale, Input weight_transposed,
                  Input weight_scale, OptionalInput grad_extra, OptionalOutput grad_x,
                  OptionalOutput grad_weight, OptionalOutput grad_bias) {
  if (grad_bias) sum_rows(res, grad_y, *grad_bias);
  if (!grad_x && !grad_weight) return;
  constexpr DType kFormat = dtype_of<dlop::f8e5m2>();
  const Rows rows = rows_of(grad_y);
  const auto transposed = res.tensor(kFormat, {grad_weight ? rows.width : 0, rows.count});
  const Factor grad = quantized(res, grad_y, kFormat, nullptr, grad_weight ? address(transposed) : nullptr);
  if (grad_x) {
    if (grad_extra) copy_unless_same(res, *grad_extra, *grad_x);
    multiply(res, grad, {View<Input>(weight_transposed.dl()), weight_scale.data<float>()}, *grad_x, {}, 1,
             grad_extra ? 1 : 0);
  }
  if (grad_weight) {
    multiply(res, {View<Input>(transposed.dl()), grad.scale},
             {View<Input>(x_transposed.dl()), x_scale.data<float>()}, *grad_weight);
  }
}

// `Saved` is the four inputs from the forward.
template <class... Saved>
struct Backward {
  static void plain(OpResource& res, Input grad_y, Saved... saved, OptionalOutput grad_x,
                    OptionalOutput grad_weight, OptionalOutput grad_bias) {
    add_backward(res, grad_y, saved..., {}, grad_x, grad_weight, grad_bias);
  }

  template <Activation Kind>
  static void after_activation(OpResource& res, Input grad_y, Input kept, Saved... saved,
                               OptionalInput grad_extra, OptionalOutput grad_x, OptionalOutput grad_weight,
                               OptionalOutput grad_bias, Output grad_before) {
    activation_gradient(res, Kind, grad_y, kept, grad_before, grad_bias);
    add_backward(res, grad_before, saved..., grad_extra, grad_x, grad_weight, {});
  }
};

using Forwards = Forward<OptionalOutput, OptionalOutput, OptionalOutput, OptionalOutput>;
using Backwards = Backward<Input, Input, Input, Input>;

// The rows share a scale, so they are no independent `...`.
dlop::OpDef& define(Library& lib, const std::string& signature) {
  return lib.def((signature + " where T: f16 | bf16 | f32, autocast T").c_str());
}

constexpr const char* kTaken =
    "x_transposed: f8e4m3[K, prod(B)], x_scale: f32[], weight_transposed: f8e4m3[K, N], weight_scale: f32[]";
constexpr const char* kGradients = "grad_weight: T[N, K]?, grad_bias: T[N]?";

template <Activation Kind>
void define_activation_fusion(Library& lib, const std::string& name) {
  define(lib, name + "_linear_fp8_backward(grad_y: T[*B, N], " + (Kind == Activation::relu ? "y" : "x") +
                  ": T[*B, N], " + kTaken +
                  ", grad_extra: T[*B, K]?) -> (grad_x: T[*B, K]? reuses grad_extra, " + kGradients +
                  ", grad_y_1: T[*B, N] reuses grad_y)")
      .doc(("The gradients of linear_fp8 and then " + name + "; grad_x includes grad_extra.").c_str())
      .template compute<Backwards::after_activation<Kind>>(any_device)
      .fuses(
          ("dlop." + name + "_backward dlop.linear_fp8_backward dlop.make_extra_output_backward?").c_str());
}

}  // namespace

void define_fp8_ops(Library& lib) {
  const std::string inputs = "(x: T[*B, K], weight: T[N, K], bias: T[N]?";
  const std::string saved =
      ", x_transposed: saved f8e4m3[K, prod(B)]?, x_scale: saved f32[]?, weight_transposed: saved f8e4m3[K, "
      "N]?,"
      " weight_scale: saved f32[]?)";
  define(lib, "linear_fp8" + inputs + ") -> (y: T[*B, N]" + saved)
      .doc("linear, with x and weight each scaled by its greatest size and rounded to e4m3.")
      .compute<Forwards::plain>(any_device)
      .backward("linear_fp8_backward")
      .waive("wrong-gradient")  // it passes straight through the rounding
      .fuses("dlop.linear_fp8 dlop.bias");
  define(lib, "linear_fp8_add" + inputs +
                  ", other: T[*B, N], scale: float = 1) -> (y: T[*B, N] reuses other" + saved)
      .doc("scale * linear_fp8(x, weight, bias) + other.")
      .compute<Forwards::then_add>(any_device)
      .fuses("dlop.linear_fp8 dlop.bias? dlop.scale? dlop.add");
  define(lib, "linear_fp8_add_in_place" + inputs +
                  ", other: mut T[*B, N], scale: float = 1) -> (y: T[*B, N] views other" + saved)
      .doc("Adds scale * linear_fp8(x, weight, bias) to other, and gives other.")
      .compute<Forwards::then_add_in_place>(any_device)
      .fuses("dlop.linear_fp8 dlop.bias? dlop.scale? dlop.add_in_place");

  const std::string taken = std::string("(grad_y: T[*B, N], ") + kTaken;
  define(lib, "linear_fp8_backward" + taken + ") -> (grad_x: T[*B, K]?, " + kGradients + ")")
      .doc("The gradients of linear_fp8, with grad_y scaled and rounded to e5m2 for the two GEMMs.")
      .only_for("x_transposed", "grad_weight")
      .compute<Backwards::plain>(any_device);
  define(lib, "linear_fp8_add_backward" + taken +
                  ", grad_extra: T[*B, K]?) -> (grad_x: T[*B, K]? reuses grad_extra, " + kGradients + ")")
      .doc("The gradients of linear_fp8, with grad_extra added to grad_x by its GEMM.")
      .compute<add_backward>(any_device)
      .fuses("dlop.linear_fp8_backward dlop.make_extra_output_backward");
  define_activation_fusion<Activation::relu>(lib, "relu");
  define_activation_fusion<Activation::gelu>(lib, "gelu");
  define_activation_fusion<Activation::gelu_tanh>(lib, "gelu_tanh");
  define_activation_fusion<Activation::silu>(lib, "silu");
}

}  // namespace standard
