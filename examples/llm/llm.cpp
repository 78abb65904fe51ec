// The ops of a language model: six row functions, which llm.py has in NumPy too, and a fused loss.
#include <dlop/rowwise.hpp>

#include "loss_cpu.hpp"

using dlop::Attribute;

constexpr auto rms_norm = [](auto x, auto w, Attribute eps) { return x / sqrt(mean(x * x) + eps) * w; };

constexpr auto layer_norm = [](auto x, auto w, auto b, Attribute eps) {
  return (x - mean(x)) / sqrt(var(x) + eps) * w + b;
};

constexpr auto softmax = [](auto x) {
  const auto grown = exp(x - max(x));
  return grown / sum(grown);
};

constexpr auto rope = [](auto x, auto cos, auto sin) {
  const auto half = floor(len(x) / 2);
  return x * cos + concatenate(-slice(x, half), slice(x, 0, half)) * sin;
};

constexpr auto swiglu = [](auto gate, auto up) { return gate / (1 + exp(-gate)) * up; };

constexpr auto cross_entropy = [](auto z, auto label, Attribute ignore) {
  const auto top = max(z);
  return where(label == ignore, 0, log(sum(exp(z - top))) + (top - at(z, label)));
};

#define FLOATS " where T: f16 | bf16 | f32 | f64"

DLOP_LIBRARY(llm, lib) {
  dlop::rowwise<rms_norm>(lib, "rms_norm(x: T[..., D], w: T[D], eps: float = 1e-6) -> (y: T[..., D])" FLOATS);
  dlop::rowwise<layer_norm>(
      lib, "layer_norm(x: T[..., D], w: T[D], b: T[D], eps: float = 1e-5) -> (y: T[..., D])" FLOATS);
  dlop::rowwise<softmax>(lib, "softmax(x: T[..., D]) -> (y: T[..., D])" FLOATS);
  dlop::rowwise<rope>(lib, "rope(x: T[..., D], cos: T[..., D], sin: T[..., D]) -> (y: T[..., D])" FLOATS);
  dlop::rowwise<swiglu>(lib, "swiglu(gate: T[..., D], up: T[..., D]) -> (y: T[..., D])" FLOATS);
  dlop::rowwise<cross_entropy>(
      lib, "cross_entropy(z: T[..., V], label: i64[...], ignore: int = -100) -> (loss: T[...])" FLOATS)
      .domain("0 <= label < V");

  auto& fused = lib.def(
      "linear_cross_entropy(x: T[..., D], weight: T[V, D], label: i64[...], bias: T[V]?, ignore: int = -100)"
      " -> (loss: ?[...], top: saved ?[...], log_total: saved ?[...])" FLOATS ", V >= 1, autocast T");
  fused.doc("Each token's cross_entropy(x @ weight.T + bias, label), with only some of the logits in memory.")
      .infer<loss::infer>()
      .compute<loss::forward<loss::Cpu>>()
      .backward("linear_cross_entropy_backward")
      .domain("0 <= label < V");

  auto& fused_backward = lib.def(
      "linear_cross_entropy_backward(grad_loss: W[...], x: T[..., D], weight: T[V, D], label: i64[...],"
      " bias: T[V]?, top: W[...], log_total: W[...], ignore: int)"
      " -> (grad_x: T[..., D]?, grad_weight: summed T[V, D]?, grad_bias: summed T[V]?)" FLOATS
      ", W: f32 | f64, V >= 1");
  fused_backward.compute<loss::backward<loss::Cpu>>();
  if constexpr (dlop::with_cuda) loss::add_gpu_kernels(fused, fused_backward);
}
