// The ops that work element by element: activations, gated ones, sums, scaling, dropout and casts.
#include <dlop/elementwise.hpp>

#include "activations.hpp"
#include "library.hpp"

namespace standard {
namespace {

using dlop::any_device, dlop::elementwise_function, dlop::elementwise_op, dlop::Value;

constexpr auto kAdd = [](Value x, Value other) { return x + other; };
constexpr auto kScale = [](Value x, dlop::Attribute scale) { return x * scale; };
constexpr auto kAddScaled = [](Value x, Value other, dlop::Attribute scale) { return x + other * scale; };

template <class Kind>
struct Functions {
  static constexpr auto kForward = [](Value x) { return Kind::value(x); };
  static constexpr auto kBackward = [](Value x, Value grad) { return Kind::gradient(x, grad); };
  static constexpr auto kGated = [](Value gate, Value x) { return Kind::value(gate) * x; };
  static constexpr auto kGatedBackward = [](Value gate, Value x, Value grad) {
    return dlop::Values{Kind::gradient(gate, grad * x), grad * Kind::value(gate)};
  };
};

// `kept` is the forward's tensor that the backward takes.
template <class Kind>
void define_activation(Library& lib, const char* name, const char* kept, const char* doc) {
  const std::string backward = named("$_backward", name);
  elementwise_op<Functions<Kind>::kForward>(lib,
                                            on_floats("$(x: T[...]) -> (y: T[...] reuses x)", name).c_str())
      .doc(doc)
      .backward(backward.c_str());
  elementwise_op<Functions<Kind>::kBackward>(
      lib,
      (backward + on_floats("($: T[...], grad_y: T[...]) -> (grad_x: T[...] reuses grad_y)", kept)).c_str())
      .doc(named("The gradient of $.", name).c_str());
}

template <class Tensor>
auto half(const Tensor& tensor, int which) {
  const int64_t width = tensor.size(-1) / 2;
  return tensor.sliced(-1, which * width, (which + 1) * width);
}

template <class Kind>
void gated(OpResource& res, Input x, Output y) {
  apply(res, elementwise_function<Functions<Kind>::kGated>(), {half(x, 0), half(x, 1)}, {y});
}

template <class Kind>
void gated_backward(OpResource& res, Input grad_y, Input x, Output grad_x) {
  apply(res, elementwise_function<Functions<Kind>::kGatedBackward>(), {half(x, 0), half(x, 1), grad_y},
        {half(grad_x, 0), half(grad_x, 1)});
}

template <class Kind>
void define_gated(Library& lib, const char* name, const char* activation) {
  lib.def(on_floats("$(x: T[..., N]) -> (y: T[..., N / 2])", name, "N % 2 == 0").c_str())
      .doc(named("$ of the last dimension's first half, times its second half.", activation).c_str())
      .compute<gated<Kind>>(any_device)
      .strided()
      .backward(named("$_backward", name).c_str());
  lib.def(on_floats("$_backward(grad_y: T[..., N / 2], x: T[..., N]) -> (grad_x: T[..., N] reuses x)", name,
                    "N % 2 == 0")
              .c_str())
      .doc(named("The gradient of $.", name).c_str())
      .compute<gated_backward<Kind>>(any_device)
      .strided();
}

void add_in_place(OpResource& res, Input x, Mutable other, Output /*y*/) {
  apply(res, elementwise_function<kAdd>(), {x, other}, {other});
}

void add_bias(OpResource& res, Input x, Input bias, Output y) {
  apply(res, elementwise_function<kAdd>(), {x, repeated(bias, x)}, {y});
}

void bias_backward(OpResource& res, Input grad_y, Output /*grad_x*/, OptionalOutput grad_bias) {
  if (grad_bias) sum_rows(res, grad_y, *grad_bias);
}

void define_sums(Library& lib) {
  elementwise_op<kAdd>(lib, on_floats("add(x: T[...], other: T[...]) -> (y: T[...] reuses x)").c_str())
      .doc("x + other.")
      .backward("add_backward");
  lib.def(on_floats("add_in_place(x: T[...], other: mut T[...]) -> (y: T[...] views other)").c_str())
      .doc("Adds x to other, and gives other.")
      .compute<add_in_place>(any_device)
      .strided()
      .backward("add_backward");
  elementwise_op<kAdd>(
      lib,
      on_floats("make_extra_output_backward(grad_y: T[...], grad_extra: T[...]) -> (grad_x: T[...] reuses "
                "grad_extra)")
          .c_str())
      .doc("The gradient of make_extra_output: grad_y + grad_extra.");

  lib.def(on_floats("bias(x: T[..., N], bias: T[N]) -> (y: T[..., N] reuses x)").c_str())
      .doc("x + bias.")
      .compute<add_bias>(any_device)
      .strided()
      .backward("bias_backward");
  lib.def(on_floats(
              "bias_backward(grad_y: T[..., N]) -> (grad_x: T[..., N] views grad_y, grad_bias: summed T[N]?)")
              .c_str())
      .doc("The gradients of bias.")
      .compute<bias_backward>(any_device);
}

void dropout(OpResource& res, Input x, double p, Output y) { kernels_for(res).dropout(res, x, p, y); }

void cast(OpResource& res, Input x, DType /*source*/, DType /*target*/, Output y) {
  if (x.dtype() == y.dtype()) return res.copy(x, y);
  kernels_for(res).cast(res, x, y);
}

void define_dropout_and_cast(Library& lib) {
  constexpr const char* kProbability = "0 <= p <= 1";
  lib.def(on_floats("dropout(x: T[...], p: float = 0.5) -> (y: T[...] reuses x)", "", kProbability).c_str())
      .doc("Zeroes each element with probability p, and divides the others by 1 - p.")
      .compute<dropout>(any_device)
      .draws(1)
      .backward("dropout_backward");
  lib.def(on_floats("dropout_backward(grad_y: T[...], p: float) -> (grad_x: T[...] reuses grad_y)", "",
                    kProbability)
              .c_str())
      .doc("The gradient of dropout, given the forward's key.")
      .compute<dropout>(any_device)
      .draws(1);

  const std::string floats = " where source: f16 | bf16 | f32 | f64, target: f16 | bf16 | f32 | f64";
  lib.def(("cast(x: source[...], source: dtype, target: dtype) -> (y: target[...])" + floats).c_str())
      .doc("x, rounded to the nearest value of another float dtype.")
      .compute<cast>(any_device)
      .backward("cast_backward");
  lib.def(("cast_backward(grad_y: target[...], source: dtype, target: dtype) -> (grad_x: source[...])" +
           floats)
              .c_str())
      .doc("The gradient of cast.")
      .compute<cast>(any_device);
}

}  // namespace

const DlopElementwise& activation_backward_function(Activation kind) {
  return visit_activation(
      kind, []<class Kind>(Kind) -> auto& { return elementwise_function<Functions<Kind>::kBackward>(); });
}

const DlopElementwise& scale_function() { return elementwise_function<kScale>(); }
const DlopElementwise& add_scaled_function() { return elementwise_function<kAddScaled>(); }

void define_elementwise_ops(Library& lib) {
  define_activation<Relu>(lib, "relu", "y", "max(x, 0).");
  define_activation<Gelu>(lib, "gelu", "x", "x times the standard normal distribution function of x.");
  define_activation<GeluTanh>(lib, "gelu_tanh", "x", "GELU, approximated with tanh.");
  define_activation<Silu>(lib, "silu", "x", "x * sigmoid(x).");
  define_gated<Gelu>(lib, "geglu", "gelu");
  define_gated<GeluTanh>(lib, "geglu_tanh", "gelu_tanh");
  define_gated<Silu>(lib, "swiglu", "silu");

  elementwise_op<kScale>(lib, on_floats("scale(x: T[...], scale: float) -> (y: T[...] reuses x)").c_str())
      .doc("x * scale.")
      .backward("scale_backward");
  elementwise_op<kScale>(
      lib,
      on_floats("scale_backward(grad_y: T[...], scale: float) -> (grad_x: T[...] reuses grad_y)").c_str())
      .doc("The gradient of scale.");
  define_sums(lib);
  define_dropout_and_cast(lib);
}

}  // namespace standard
