"""The row functions of a language model, in NumPy. llm.cpp has the same in C++."""

import numpy as np

import dlop

FLOATS = " where T: f16 | bf16 | f32 | f64"


@dlop.rowwise("rms_norm(x: T[..., D], w: T[D], eps: float = 1e-6) -> (y: T[..., D])" + FLOATS)
def rms_norm(x, w, eps):
    return x / np.sqrt((x * x).mean() + eps) * w


@dlop.rowwise("layer_norm(x: T[..., D], w: T[D], b: T[D], eps: float = 1e-5) -> (y: T[..., D])" + FLOATS)
def layer_norm(x, w, b, eps):
    return (x - x.mean()) / np.sqrt(x.var() + eps) * w + b


@dlop.rowwise("softmax(x: T[..., D]) -> (y: T[..., D])" + FLOATS)
def softmax(x):
    grown = np.exp(x - x.max())
    return grown / grown.sum()


@dlop.rowwise("rope(x: T[..., D], cos: T[..., D], sin: T[..., D]) -> (y: T[..., D])" + FLOATS)
def rope(x, cos, sin):
    half = len(x) // 2
    first, second = x[:half], x[half:]
    return x * cos + np.concatenate([-second, first]) * sin


@dlop.rowwise("swiglu(gate: T[..., D], up: T[..., D]) -> (y: T[..., D])" + FLOATS)
def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


@dlop.rowwise("cross_entropy(z: T[..., V], label: i64[...], ignore: int = -100) -> (loss: T[...])" + FLOATS)
def cross_entropy(z, label, ignore):
    if label == ignore:
        return 0.0
    top = z.max()
    return np.log(np.exp(z - top).sum()) + (top - z[label])
