// A fused AdamW: one call updates any number of parameters. optimizer.py makes a torch.optim.Optimizer of it.
#include "cpu.hpp"

using dlop::Input, dlop::Mutable, dlop::OpResource, dlop::Variadic;

// Whether the tensors lie in memory in the same order, such as channels last, and with no gaps.
bool lie_alike(const Mutable& param, const Input& grad, const Input& mean, const Input& square) {
  int64_t span = 1;
  for (int dim = 0; dim < param.rank(); ++dim) {
    if (param.size(dim) == 1) continue;
    const int64_t stride = param.stride(dim);
    if (stride < 0 || grad.stride(dim) != stride || mean.stride(dim) != stride ||
        square.stride(dim) != stride)
      return false;
    span += (param.size(dim) - 1) * stride;
  }
  return span == param.numel();
}

template <class T>
Entry<T> entry_of(const dlop::Output& param, const Input& grad, const dlop::Output& mean,
                  const dlop::Output& square) {
  return {param.data<T>(), grad.data<T>(), mean.data<float>(), square.data<float>(), param.numel()};
}

template <class T>
void update(OpResource& res, Rule rule, const std::vector<Entry<T>>& entries) {
  if constexpr (dlop::with_cuda) {
    if (res.device().device_type == kDLCUDA) return update_on_gpu(res, rule, entries);
  }
  update_on_cpu(res, rule, entries);
}

template <class T>
void update_through_copies(OpResource& res, Rule rule, Mutable param, Input grad, Mutable mean,
                           Mutable square) {
  const auto copy_of = [&](const Input& x) {
    auto copy = res.tensor_like(x);
    res.copy(x, copy);
    return copy;
  };
  const auto new_param = copy_of(param), new_mean = copy_of(mean), new_square = copy_of(square);
  update<T>(res, rule, {entry_of<T>(new_param, res.dense(grad), new_mean, new_square)});
  res.copy(new_param, param);
  res.copy(new_mean, mean);
  res.copy(new_square, square);
}

void adamw(OpResource& res, Variadic<Mutable> params, Variadic<Input> grads, Variadic<Mutable> means,
           Variadic<Mutable> squares, int64_t step, double lr, double beta1, double beta2, double eps,
           double weight_decay) {
  const Rule rule(step, lr, beta1, beta2, eps, weight_decay);
  dlop::dispatch<float, dlop::bf16>(params[0].dtype(), [&](auto zero) {
    using T = decltype(zero);
    std::vector<Entry<T>> entries;
    for (int64_t i = 0; i < params.size(); ++i) {
      if (params[i].numel() == 0) continue;
      if (lie_alike(params[i], grads[i], means[i], squares[i])) {
        entries.push_back(entry_of<T>(params[i], grads[i], means[i], squares[i]));
      } else {
        update_through_copies<T>(res, rule, params[i], grads[i], means[i], squares[i]);
      }
    }
    update(res, rule, entries);
  });
}

DLOP_LIBRARY(adamw, lib) {
  lib.def(
         "adamw(params: mut T[each *S]+, grads: T[each *S]+,"
         " means: mut f32[each *S]+, squares: mut f32[each *S]+,"
         " step: int, lr: float, beta1: float = 0.9, beta2: float = 0.999,"
         " eps: float = 1e-8, weight_decay: float = 0.01) -> ()"
         " where T: f32 | bf16, step >= 1, lr >= 0, 0 <= beta1 < 1, 0 <= beta2 < 1,"
         " eps >= 0, weight_decay >= 0")
      .doc("One step of AdamW, in place. `means` and `squares` are the moments, and `step` counts from 1.")
      .compute<adamw>(dlop::built_devices)
      .strided();
}
