"""What the ops of large.cpp, values.cpp and ../tempting.cpp should compute."""

import math

import numpy as np

_erfc = np.frompyfunc(math.erfc, 1, 1)


def _op(*names):
    """Gives a function the names of some ops, and of their sound twins."""

    def register(function):
        globals().update({prefix + name: function for name in names for prefix in ("", "sound_")})

    return register


def _softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _gelu(x):
    return x * _erfc(-x / math.sqrt(2)).astype(float) / 2


def _norm(x, eps=1e-5):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def _adagrad(ws, gs, lr, eps):
    for w, g in zip(ws, gs, strict=True):
        w -= lr * g / (abs(g) + eps)


def _rope(x):
    angles = np.arange(len(x))[:, None] * 10000.0 ** -(np.arange(x.shape[1]) / x.shape[1])
    return x * np.cos(angles)


def _block_quantise(x):
    blocks = np.split(x, range(64, len(x), 64))
    steps = [max(abs(block).max(initial=0), 1e-20) / 7 for block in blocks]
    return np.concatenate([np.rint(block / step) * step for block, step in zip(blocks, steps, strict=True)])


_op("block_sum", "half_sum")(lambda x: x.sum(-1))
_op("tail_norm", "norm_without_eps", "norm_narrow_total", "norm_narrow_square")(_norm)
_op("tail_bias", "shift")(lambda x, bias: x + bias)
_op("scan")(lambda x: x.cumsum(-1))
_op("online_logsumexp")(lambda x: np.logaddexp.reduce(x, -1))
_op("matmul")(np.matmul)
_op("pick")(lambda x, label: x[np.arange(len(x)), label])
_op("weigh")(lambda x, w: x * w)
_op("centre")(lambda x: x - x.mean(-1, keepdims=True))
_op("count_positive")(lambda x: (x > 0).sum())
_op("squared_norm")(lambda x: x @ x)
_op("embed")(lambda table, index: table[index])
_op("double_rows")(lambda x: 2 * x)
_op("negate")(np.negative)
_op("first_column")(lambda x: x[:, 0])
_op("strided_sum")(lambda x: np.sin(x).sum())
_op("frequencies")(lambda x, base: x * base ** -(np.arange(len(x)) / len(x)))
_op("window")(lambda x: x * np.arange(1, len(x) + 1) / len(x))

_op("softmax", "negative_softmax")(_softmax)
_op("softplus", "far_softplus")(lambda x: np.logaddexp(x, 0))
_op("sigmoid")(lambda x: 1 / (1 + np.exp(-x)))
_op("hardswish")(lambda x: x * np.clip(x + 3, 0, 6) / 6)
_op("row_max", "least_max")(lambda x: x.max(-1))
_op("relu")(lambda x: np.maximum(x, 0))
_op("standardise")(lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.1))
_op("leaky")(lambda x, slope: np.where(x < 0, slope * x, x))
_op("flip")(np.flip)
_op("shift_scale")(lambda x, bias, scale: (x + bias) * scale)
_op("add_gelu")(lambda x, other: _gelu(x + other))
_op("cube")(lambda x: x**3)
_op("gelu")(_gelu)
_op("variance")(lambda x: x.var(-1, ddof=1))
_op("quantise")(lambda x, step: np.clip(np.rint(x / step), -128, 127))
_op("adagrad")(_adagrad)

_op("exponential")(np.exp)
_op("scaled_exponential")(lambda x, w: w * np.exp(x))
_op("logarithm")(lambda x: np.log(x + 10))
_op("fmax")(np.fmax)
_op("saturate")(lambda x: np.clip(x * x, 0, 448))
_op("cancelling")(lambda x: np.expm1(x) / x)
_op("product")(lambda x: x.prod(-1))
_op("reciprocal_sum")(lambda x: 1 / x.sum(-1))
_op("sign_of_sum")(lambda x: np.sign(x.sum(-1)))
_op("argmax")(lambda x: x.argmax(-1))
_op("median")(lambda x: np.sort(x)[..., x.shape[-1] // 2])
_op("relu_max")(lambda x: np.fmax.reduce(x, -1, initial=0))
_op("block_quantise")(_block_quantise)
_op("local_mean")(lambda x, radius: [x[max(i - radius, 0) : i + radius + 1].mean() for i in range(len(x))])
_op("masked_sum")(lambda x, length: x[: max(length, 0)].sum())
_op("rope")(_rope)
_op("atomic_sum")(np.sum)
_op("wrapping_square")(lambda x: x * x)
