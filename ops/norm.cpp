// LayerNorm and RMSNorm, and their fusions with the sum that comes before them in a residual block.
#include "library.hpp"

namespace standard {
namespace {

using dlop::any_device, dlop::Inference, dlop::Ints, dlop::Shape;
using OptionalShape = dlop::Optional<Shape>;

DType wide_dtype(const Shape& x) {
  return x.dtype() == dlop::dtype_of<double>() ? x.dtype() : dlop::dtype_of<float>();
}

// The dtype of both parameters and of their gradients. The backward is not given the bias, so it follows the
// weight.
template <class Tensor>
DType parameter_dtype(const Tensor& x, const dlop::Optional<Tensor>& weight) {
  return weight ? weight->dtype() : x.dtype();
}

void check_parameters(const Shape& x, const OptionalShape& weight, const OptionalShape& bias = {}) {
  const DType dtype = parameter_dtype(x, weight);
  if (dtype != x.dtype() && dtype != wide_dtype(x)) {
    dlop::fail(DLOP_INVALID_ARGUMENT, "'weight' must be %s%s, since 'x' is %s; got %s", x.dtype().name(),
               x.dtype() == wide_dtype(x) ? "" : " or f32", x.dtype().name(), dtype.name());
  }
  if (bias && bias->dtype() != dtype) {
    dlop::fail(DLOP_INVALID_ARGUMENT, "'bias' must be %s, since 'x' is and there is no 'weight'; got %s",
               dtype.name(), bias->dtype().name());
  }
}

// `Bias` and `GradBias` are each one parameter for LayerNorm, and none for RMSNorm.
template <class... Bias>
struct Forward {
  static constexpr bool kCentred = sizeof...(Bias) == 1;

  static void run(OpResource& res, const Input& x, const void* other, const OptionalInput& weight, Ints shape,
                  double eps, void* sum, const Output& y, const Output& statistics,
                  const OptionalInput& bias = {}) {
    kernels_for(res).norm(
        res, {rows_of(x, shape.size()), parameter_dtype(x, weight), kCentred, eps, address(x), other,
              address(weight), address(bias), sum, address(y), address(statistics)});
  }

  static void plain(OpResource& res, Input x, OptionalInput weight, Bias... bias, Ints shape, double eps,
                    Output y, Output statistics) {
    run(res, x, nullptr, weight, shape, eps, nullptr, y, statistics, bias...);
  }

  static void after_add(OpResource& res, Input x, Input other, OptionalInput weight, Bias... bias, Ints shape,
                        double eps, Output y, Output statistics, OptionalOutput sum) {
    run(res, x, address(other), weight, shape, eps, address(sum), y, statistics, bias...);
  }

  static void after_add_in_place(OpResource& res, Input x, Mutable other, OptionalInput weight, Bias... bias,
                                 Ints shape, double eps, Output y, Output statistics,
                                 OptionalOutput /*sum*/) {
    run(res, x, address(other), weight, shape, eps, address(other), y, statistics, bias...);
  }

  template <class... Other>
  static void infer(Inference& inference, Shape x, Other... /*other*/, OptionalShape weight,
                    std::conditional_t<true, OptionalShape, Bias>... bias, Ints /*shape*/, double /*eps*/) {
    check_parameters(x, weight, bias...);
    inference.set_output(1, {}, wide_dtype(x));
  }
};

template <class... GradBias>
struct Backward {
  static constexpr bool kCentred = sizeof...(GradBias) == 1;

  static void run(OpResource& res, const Input& grad_y, const Input& x, const OptionalInput& weight,
                  const Input& statistics, const void* grad_extra, Ints shape, const OptionalOutput& grad_x,
                  const OptionalOutput& grad_weight, const OptionalOutput& grad_bias = {}) {
    kernels_for(res).norm_backward(
        res, {rows_of(x, shape.size()), parameter_dtype(x, weight), kCentred, address(grad_y), address(x),
              address(weight), address(statistics), grad_extra, address(grad_x), address(grad_weight),
              address(grad_bias)});
  }

  static void plain(OpResource& res, Input grad_y, Input x, OptionalInput weight, Input statistics,
                    Ints shape, OptionalOutput grad_x, OptionalOutput grad_weight, GradBias... grad_bias) {
    run(res, grad_y, x, weight, statistics, nullptr, shape, grad_x, grad_weight, grad_bias...);
  }

  static void then_add(OpResource& res, Input grad_y, Input x, OptionalInput weight, Input statistics,
                       Input grad_extra, Ints shape, OptionalOutput grad_x, OptionalOutput grad_weight,
                       GradBias... grad_bias) {
    run(res, grad_y, x, weight, statistics, address(grad_extra), shape, grad_x, grad_weight, grad_bias...);
  }

  template <class... Extra>
  static void infer(Inference& inference, Shape grad_y, Shape x, OptionalShape weight, Shape statistics,
                    Extra... /*grad_extra*/, Ints /*shape*/) {
    check_parameters(x, weight);
    if (statistics.dtype() != wide_dtype(grad_y)) {
      dlop::fail(DLOP_INVALID_ARGUMENT, "'statistics' must be %s, since 'grad_y' is %s; got %s",
                 wide_dtype(grad_y).name(), grad_y.dtype().name(), statistics.dtype().name());
    }
    if (kCentred) inference.set_output(2, {}, parameter_dtype(x, weight));
  }
};

template <class F, class B>
void define_norm(Library& lib, const char* name, const char* doc) {
  const std::string rows = "T[..., *normalized_shape]";
  const std::string row = "W[*normalized_shape]?";
  const std::string statistics = F::kCentred ? "[..., 2]" : "[..., 1]";
  const std::string parameters = ", weight: " + row + (F::kCentred ? ", bias: " + row : "") +
                                 ", normalized_shape: int[], eps: float = 1e-5) -> (y: " + rows;
  const std::string saved = ", statistics: saved ?" + statistics;
  const auto define = [&](const std::string& signature, const char* clauses) -> dlop::OpDef& {
    return lib.def(on_floats(signature.c_str(), name, clauses).c_str());
  };
  constexpr const char* kClauses = "W: f16 | bf16 | f32 | f64, len(normalized_shape) >= 1, eps >= 0";

  define("$(x: " + rows + parameters + " reuses x" + saved + ")", kClauses)
      .doc(doc)
      .template compute<F::plain>(any_device)
      .template infer<&F::template infer<>>()
      .backward(named("$_backward", name).c_str());
  define("add_$(x: " + rows + ", other: " + rows + parameters + saved + ", x_1: " + rows + "? reuses x)",
         kClauses)
      .doc(named("$ of x + other, which is x_1, in one pass.", name).c_str())
      .template compute<F::after_add>(any_device)
      .template infer<&F::template infer<Shape>>()
      .fuses(named("dlop.add dlop.$", name).c_str());
  define("add_in_place_$(x: " + rows + ", other: mut " + rows + parameters + " reuses x" + saved +
             ", x_1: " + rows + "? views other)",
         kClauses)
      .doc(named("Adds x to other, and gives $ of that, in one pass.", name).c_str())
      .template compute<F::after_add_in_place>(any_device)
      .template infer<&F::template infer<Shape>>()
      .fuses(named("dlop.add_in_place dlop.$", name).c_str());

  const std::string taken =
      "(grad_y: " + rows + ", x: " + rows + ", weight: " + row + ", statistics: S" + statistics;
  const std::string given = ", normalized_shape: int[]) -> (grad_x: " + rows +
                            "? reuses grad_y, grad_weight: summed " + row +
                            (F::kCentred ? ", grad_bias: summed ?[*normalized_shape]?" : "") + ")";
  constexpr const char* kBackwardClauses =
      "W: f16 | bf16 | f32 | f64, S: f32 | f64, len(normalized_shape) >= 1";
  define("$_backward" + taken + given, kBackwardClauses)
      .doc(named("The gradients of $, in one pass.", name).c_str())
      .template compute<B::plain>(any_device)
      .template infer<&B::template infer<>>();
  define("$_add_backward" + taken + ", grad_extra: " + rows + given, kBackwardClauses)
      .doc(named("The gradients of $, with grad_extra added to grad_x, in one pass.", name).c_str())
      .template compute<B::then_add>(any_device)
      .template infer<&B::template infer<Shape>>()
      .fuses(named("dlop.$_backward dlop.make_extra_output_backward", name).c_str());
}

}  // namespace

void define_norm_ops(Library& lib) {
  define_norm<Forward<OptionalInput>, Backward<OptionalOutput>>(
      lib, "layer_norm", "(x - mean) / sqrt(variance + eps) * weight + bias, over the last dimensions.");
  define_norm<Forward<>, Backward<>>(lib, "rms_norm",
                                     "x / sqrt(mean(x * x) + eps) * weight, over the last dimensions.");
}

}  // namespace standard
