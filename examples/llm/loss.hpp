// A linear layer and its cross-entropy, for any device. The logits are made for one block of the vocabulary
// at a time, and the backward makes them again. That costs one more product, and needs no memory of their
// size or the weight's. `Device` is Cpu in loss_cpu.hpp, or Gpu in loss.cu.
#pragma once

#include <algorithm>
#include <cmath>
#include <dlop/plugin.hpp>
#include <limits>

namespace loss {

using dlop::Elements, dlop::Input, dlop::OpResource, dlop::OptionalInput, dlop::OptionalOutput, dlop::Output;
using dlop::Row, dlop::Wide;

// The sum of exp(logit) over some logits, as exp(top) * total, which cannot overflow.
template <class W>
struct ExpSum {
  static constexpr W kLowest = std::numeric_limits<W>::lowest();  // finite, so that a logit may be -inf

  DLOP_HOST_DEVICE void raise(W least) {
    if (least <= top) return;
    total *= std::exp(top - least);
    top = least;
  }

  DLOP_HOST_DEVICE void add(const ExpSum& other) {
    raise(other.top);
    total += other.total * std::exp(other.top - top);
  }

  W top = kLowest;
  W total = 0;
};

// Every token's logits for the words from `first` on.
template <class W>
struct Block {
  // The column of a token's label, or -1 if that is in another block.
  DLOP_HOST_DEVICE int64_t column(int64_t token) const {
    return label[token] >= first && label[token] - first < logits.size(1) ? label[token] - first : -1;
  }

  Elements<const W, 2> logits;
  int64_t first;
  Row<const int64_t> label;
  int64_t ignore;
};

// A block has about as many logits as the device's cache holds. A narrower one would slow the products down.
template <class Device>
int64_t block_width(int64_t tokens, int64_t words) {
  constexpr int64_t kStep = 256;
  const int64_t steps = Device::kCachedLogits / kStep / std::max<int64_t>(tokens, 1);
  return std::min(words, kStep * std::clamp<int64_t>(steps, 1, 16));
}

template <class Device, class To, class From>
void convert(OpResource& res, Row<const From> from, Row<To> to) {
  Device::each(res, to.size(), [=] DLOP_HOST_DEVICE(int64_t i) { to[i] = static_cast<To>(from[i]); });
}

// Calls `use(block)` for each block in turn. Its logits lie at the left of `room`.
template <class Device, class T, class Use>
void for_each_block(OpResource& res, const Input& x, const Input& weight, const Input& label,
                    const OptionalInput& bias, int64_t ignore, const Output& room, const Use& use) {
  using W = Wide<T>;
  const int64_t words = weight.size(0);
  Device::check_labels(label.as<int64_t, 1>(), words, ignore);
  const auto wide_bias = res.tensor(room.dtype(), {bias ? words : 0});
  if (bias) convert<Device>(res, bias->as<T, 1>(), wide_bias.as<W, 1>());

  for (int64_t first = 0; first < words; first += room.size(1)) {
    const int64_t end = std::min(words, first + room.size(1));
    const auto logits = room.sliced(1, 0, end - first);
    res.gemm(x.reshaped({label.numel(), x.size(-1)}), weight.sliced(0, first, end).transposed(), logits,
             bias ? dlop::Epilogue{}.bias(wide_bias.sliced(0, first, end)) : dlop::Epilogue{});
    use(Block<W>{logits.as<W, 2>(), first, label.as<int64_t, 1>(), ignore});
  }
}

// Joins each token's sums. `loss` comes in as the logit of the token's label.
template <class Device, class W>
void finish(OpResource& res, const ExpSum<W>* sums, Row<const int64_t> label, int64_t words, int64_t ignore,
            Row<W> loss, Row<W> top, Row<W> log_total) {
  Device::each(res, label.size(), [=] DLOP_HOST_DEVICE(int64_t token) {
    ExpSum<W> sum;
    for (int lane = 0; lane < Device::kLanes; ++lane) sum.add(sums[token * Device::kLanes + lane]);
    top[token] = sum.top;
    log_total[token] = std::log(sum.total);
    if (label[token] == ignore) {
      loss[token] = 0;
    } else if (label[token] >= 0 && label[token] < words) {
      loss[token] = log_total[token] + (sum.top - loss[token]);
    } else {
      loss[token] = log_total[token] = NAN;  // which makes the gradients NaN too
    }
  });
}

template <class Device>
void forward(OpResource& res, Input x, Input weight, Input label, OptionalInput bias, int64_t ignore,
             Output loss, Output top, Output log_total) {
  dlop::dispatch_float(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    using W = Wide<T>;
    const int64_t tokens = label.numel();
    const int64_t words = weight.size(0);
    const auto room = res.tensor(loss.dtype(), {tokens, block_width<Device>(tokens, words)});
    auto* const sums = res.workspace<ExpSum<W>>(tokens * Device::kLanes);
    for_each_block<Device, T>(res, x, weight, label, bias, ignore, room, [&](const Block<W>& block) {
      Device::fold(res, block, sums, loss.as<W, 1>());
    });
    finish<Device>(res, sums, label.as<int64_t, 1>(), words, ignore, loss.as<W, 1>(), top.as<W, 1>(),
                   log_total.as<W, 1>());
  });
}

// One product gives a block's part of the weight's gradient whole. Only x's is a sum over the blocks.
template <class Device>
void backward(OpResource& res, Input grad_loss, Input x, Input weight, Input label, OptionalInput bias,
              Input top, Input log_total, int64_t ignore, OptionalOutput grad_x, OptionalOutput grad_weight,
              OptionalOutput grad_bias) {
  dlop::dispatch_float(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    using W = Wide<T>;
    constexpr bool kNarrow = !std::is_same_v<T, W>;
    const int64_t tokens = label.numel();
    const int64_t features = x.size(-1);
    const auto room = res.tensor(dlop::dtype_of<W>(), {tokens, block_width<Device>(tokens, weight.size(0))});
    const auto grad_room = kNarrow ? res.tensor(x.dtype(), room.shape()) : room;
    const auto total_x = grad_x && !kNarrow ? grad_x->reshaped({tokens, features})
                                            : res.tensor(room.dtype(), {grad_x ? tokens : 0, features});

    for_each_block<Device, T>(res, x, weight, label, bias, ignore, room, [&](const Block<W>& block) {
      const int64_t first = block.first;
      const int64_t end = first + block.logits.size(1);
      const auto grad = grad_room.sliced(1, 0, end - first);
      Device::differentiate(res, block, grad_loss.as<W, 1>(), top.as<W, 1>(), log_total.as<W, 1>(),
                            grad.template as<T, 2>());
      if (grad_x) res.gemm(grad, weight.sliced(0, first, end), total_x, dlop::Epilogue{}.beta(first > 0));
      if (grad_weight)
        res.gemm(grad.transposed(), x.reshaped({tokens, features}), grad_weight->sliced(0, first, end));
      if (grad_bias) res.sum(grad, grad_bias->sliced(0, first, end));
    });
    if (grad_x && kNarrow) convert<Device, T, W>(res, total_x.template as<W, 1>(), grad_x->as<T, 1>());
  });
}

// The loss and what is saved are f32, as under autocast, unless the inputs are f64.
inline void infer(dlop::Inference& inference, dlop::Shape x, dlop::Shape /*weight*/, dlop::Shape /*label*/,
                  dlop::Optional<dlop::Shape> /*bias*/, int64_t /*ignore*/) {
  const dlop::DType wide = x.dtype() == dlop::dtype_of<double>() ? x.dtype() : dlop::dtype_of<float>();
  for (int output = 0; output < 3; ++output) inference.set_output(output, {}, wide);
}

void add_gpu_kernels(dlop::OpDef& op, dlop::OpDef& op_backward);  // in loss.cu

}  // namespace loss
