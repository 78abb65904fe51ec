"""The table of features. Each row is an op of tests/plugins/conformance.cpp, its inputs and its reference.

A reference takes `xp`, a framework's few functions that are not methods of its arrays, and then the op's
arguments. It returns the outputs that users see, and then the `mut` inputs, which it writes where it can.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import philox_reference

import dlop


@dataclass(frozen=True)
class Array:
    """An input. A dimension is a number, or a name whose size changes from run to run."""

    dims: tuple
    dtype: str = "float32"
    differentiated: bool = True


def array(*dims, dtype="float32"):
    return Array(dims, dtype)


def held(*dims, dtype="float32"):
    """An input whose gradient nobody asks for."""
    return Array(dims, dtype, differentiated=False)


@dataclass(frozen=True)
class Feature:
    name: str
    title: str  # in the manual
    op: str
    inputs: list[Array]
    reference: Callable
    # use(op, xp, *inputs) is the model. It gets the op, or the reference in its place.
    use: Callable = lambda op, xp, *inputs: op(*inputs)
    # effect(lib) reads and resets what an op with no output did. That must be the size of the first input.
    effect: Callable | None = None
    # Arrays that the model closes over, by sparse format or as "constant". `use` takes them by these names.
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    # The order in memory that the first output must have, outermost dimension first.
    order: tuple | None = None


KEY = dlop.random.Key(seed=5, offset=8)
UNIFORM = philox_reference.uniform(philox_reference.bits(*KEY, count=64)).tolist()
PATTERN = np.array([[0, 1.5], [0, 0], [-2, 0.5]], np.float32)
SETTINGS = {
    "count": 3,
    "gain": 0.3,
    "flip": True,
    "mode": "up",
    "ints": [4, 6],
    "floats": [0.1, 0.4],
    "bools": [False, True],
    "words": ["a", "b"],
}


def extend(xp, x, extra=None):
    return (2 * x, None) if extra is None else (3 * x, -extra)


def positives(xp, x):
    return xp.select(x[0] > 0, x, xp.arange(x.shape[1], dtype=xp.int32))


def accumulate(xp, total, x):
    total += x
    return total


def remember(xp, state, x):
    y = (state + 0) * x
    state += xp.detach(x)
    return y, state


def keep_state(op, xp, state, x):
    y, new_state = op(state, x)
    return y, xp.detach(new_state)


def sgd(xp, ws, gs, lr):
    return [accumulate(xp, w, -lr * g) for w, g in zip(ws, gs, strict=True)]


def optimise(op, xp, w, x):
    row, slope = w[0] + 0, xp.detach(x)
    return op([w, row], [slope, slope[1]], lr=0.5), op([], [], lr=0.5), 2 * x


def band(xp, x, lo=None, hi=0.777):
    return xp.where((x >= (-1 if lo is None else lo)) & (x <= (1 if hi is None else hi)), x, 0 * x)


def decay(xp, x, step, lr):
    return x * lr / step


def counting(xp, size):
    return xp.arange(size, dtype=xp.float32) + 1


def noisy(xp, x, key=None):
    if key is KEY:
        return x * (1 + xp.asarray(UNIFORM, dtype=xp.float32)[: math.prod(x.shape)].reshape(x.shape))
    return x * (1 + xp.uniform(x, key))


def draw_twice(op, xp, x):
    """Dividing by the noise leaves `x`, with a slope of 1 if the backward draws what the forward drew."""
    first, second = op(x, **xp.seeded(1)), op(x, **xp.seeded(2))
    noise, other = xp.detach(first / x), xp.detach(second / x)
    return first / noise, xp.astype(abs(noise - other).sum() > 0.1, xp.int32)


def tuned(xp, x, count, gain, flip, mode, ints, floats, bools, words, bias=0.25):
    factor = (count + ints[0] - ints[1]) * gain + floats[0] / floats[1] + bias
    factor += (mode == "up") + 0.5 * bools[0] + 0.25 * bools[1] + 0.125 * (words[1] == "b")
    return x * (-factor if flip else factor)


def linear(xp, x, w, bias):
    product = x @ w.mT
    return product + xp.astype(bias, product.dtype)


FEATURES = [
    Feature(
        "broadcast",
        "`...` that broadcasts",
        "times",
        [array("N"), array("B", 1)],
        lambda xp, a, b: a * b,
    ),
    Feature(
        "group", "`...` beside a group", "weigh", [array("B", "N", 3), array("N", 3)], lambda xp, a, b: a * b
    ),
    Feature(
        "axis",
        "Groups around `@ axis`",
        "sum_along",
        [array("B", "N", 3)],
        lambda xp, x, axis: x.sum(axis),
        use=lambda op, xp, x: op(x, axis=1),
    ),
    Feature("summed", "A `summed` output", "total", [array("B", "N")], lambda xp, x: x.sum(0)),
    Feature(
        "computed",
        "Computed sizes, and constraints",
        "thin",
        [array("B", "N")],
        lambda xp, x, skip, stride: x[..., skip :: stride[0]] + 0,
        use=lambda op, xp, x: op(x, skip=2, stride=[3]),
    ),
    Feature("callback", "An inference callback", "twice", [array("N")], lambda xp, x: xp.concatenate([x, x])),
    Feature("dependent", "A size that depends on the data", "positives", [array(3, "N")], positives),
    Feature(
        "symbolic",
        "A size from an `int` that changes",
        "head",
        [array("N", 3)],
        lambda xp, x, n: x[:n] + 0,
        use=lambda op, xp, x: op(x, n=x.shape[0] - 3),
    ),
    Feature(
        "permuted",
        "The memory order of an elementwise op",
        "times",
        [array("B", "N", 2, 3), array(3, 1, 1)],
        lambda xp, a, b: a * b,
        use=lambda op, xp, x, w: op(xp.moveaxis(x, 3, 1), w),
        order=(0, 2, 3, 1),
    ),
    Feature(
        "like",
        "`like`",
        "by_column",
        [array("B", "N", 2, 3)],
        lambda xp, x: x * counting(xp, 2),
        use=lambda op, xp, x: op(xp.moveaxis(x, 3, 1)),
        order=(0, 2, 3, 1),
    ),
    Feature(
        "ordered",
        "`channels_last` and `order`",
        "by_channel",
        [array("B", 3, "N", 2)],
        lambda xp, x: x * counting(xp, 3)[:, None, None],
        order=(0, 2, 3, 1),
    ),
    Feature(
        "optional",
        "Optional inputs and outputs",
        "extend",
        [array("N"), array("B")],
        extend,
        use=lambda op, xp, x, extra: (op(x, extra), op(x)),
    ),
    Feature(
        "list",
        "A list of inputs",
        "concat",
        [array("B", "N"), array("B", 3)],
        lambda xp, xs, axis: xp.concatenate(xs, axis),
        use=lambda op, xp, a, b: op([a, b, a], axis=1),
    ),
    Feature(
        "lists",
        "A list of outputs",
        "numbered",
        [array("B", "N"), array("B", 3)],
        lambda xp, xs: [(n + 2) * x for n, x in enumerate(xs)],
        use=lambda op, xp, a, b: op([a, b]),
    ),
    Feature(
        "several",
        "Several lists",
        "products",
        [array("B", "N"), array(3)],
        lambda xp, xs, ws: [x * w for x, w in zip(xs, ws, strict=True)],
        use=lambda op, xp, a, b: op([a, b], [a + 1, xp.detach(b)]),
    ),
    Feature(
        "empty",
        "An empty list",
        "sum_all",
        [array("B", "N")],
        lambda xp, xs: sum((x.sum() for x in xs), xp.arange(1, dtype=xp.float32).sum()),
        use=lambda op, xp, x: x * (op([]) + op([x, x[0]])),
    ),
    Feature(
        "counted",
        "Outputs that an attribute counts",
        "split",
        [array("B", 5)],
        lambda xp, x, sizes: [x[..., : sizes[0]] + 0, x[..., sizes[0] :] + 0],
        use=lambda op, xp, x: op(x, sizes=[2, 3]),
    ),
    Feature(
        "sparse_input",
        "Sparse inputs",
        "mask",
        [array(3, 2)],
        lambda xp, a, x: xp.dense(a) * x,
        use=lambda op, xp, x, csr, row_sparse: (op(csr, x), op(row_sparse, x)),
        constants={"csr": PATTERN, "row_sparse": PATTERN},
    ),
    Feature(
        "dense_form",
        "The dense form of an op with a sparse one",
        "either",
        [held("B", "N"), array("B", "N")],
        lambda xp, a, x: a * x,
    ),
    Feature(
        "sparse_output",
        "A sparse output",
        "diagonal",
        [held("N"), array("N")],
        lambda xp, x: xp.csr(xp.diag(x)),
        use=lambda op, xp, x, w: xp.dense(op(x)) * w,
    ),
    Feature(
        "sparse_gradient",
        "A sparse gradient",
        "lookup",
        [array(3, 2), held("B", dtype="int32")],
        lambda xp, w, index: xp.lookup(w, index),
    ),
    Feature("mut", "A `mut` input, with no backward", "accumulate", [held("B", "N"), array("N")], accumulate),
    Feature(
        "state",
        "A `mut` input, with a backward",
        "remember",
        [held("N"), array("N")],
        remember,
        use=keep_state,
    ),
    Feature(
        "mut_lists", "`mut` lists, also empty", "sgd", [held("B", "N"), array("B", "N")], sgd, use=optimise
    ),
    Feature(
        "written",
        "A gradient through a write",
        "grow",
        [array("B", "N"), array("N")],
        lambda xp, x, w: xp.exp(x * w),
        use=lambda op, xp, x, w: op(x / 2, w),
    ),
    Feature(
        "constant",
        "A constant, which stays one",
        "packed",
        [array("B", 3)],
        lambda xp, x, w: x * w,
        use=lambda op, xp, x, constant: op(x, constant),
        constants={"constant": np.array([0.5, -2, 1.5], np.float32)},
    ),
    Feature(
        "reuses",
        "`reuses`",
        "negate",
        [array("B", "N")],
        lambda xp, x: -x,
        use=lambda op, xp, x: (op(op(x)) * x, op(2 * x)),
    ),
    Feature(
        "views",
        "`views`",
        "flatten",
        [array("B", "N")],
        lambda xp, x: x.reshape(-1),
        use=lambda op, xp, x: op(x) + op(2 * x),
    ),
    Feature(
        "no_output",
        "No output",
        "observe",
        [array("B", "N")],
        lambda xp, x: None,
        use=lambda op, xp, x: (op(x), 2 * x),
        effect=lambda lib: lib.observed(),
    ),
    Feature(
        "no_input",
        "No input",
        "ramp",
        [array("B", 2, 3)],
        lambda xp, shape: xp.arange(math.prod(shape), dtype=xp.float32).reshape(shape),
        use=lambda op, xp, x: x * op(shape=[2, 3]),
    ),
    Feature(
        "keyed",
        "Random draws from a `dlop.random.Key`",
        "noisy",
        [array("B", "N")],
        noisy,
        use=lambda op, xp, x: op(x, key=KEY),
    ),
    Feature("random", "Random draws from the framework", "noisy", [array("B", "N")], noisy, use=draw_twice),
    Feature(
        "attributes",
        "Attributes of every type",
        "tuned",
        [array("B", "N")],
        tuned,
        use=lambda op, xp, x: op(x, **SETTINGS),
    ),
    Feature(
        "changing",
        "Numbers that change",
        "decay",
        [array("B", "N")],
        decay,
        use=lambda op, xp, x: op(x, step=xp.changing(x.shape[0]), lr=xp.changing(x.shape[1]) / 3),
    ),
    Feature(
        "measured",
        "A `float` that comes from a tensor",
        "decay",
        [array("B", "N")],
        decay,
        use=lambda op, xp, x: op(x, step=2, lr=xp.detach(x)[0, 0]),
    ),
    Feature(
        "none",
        "Optional attributes",
        "band",
        [array("B", "N")],
        band,
        use=lambda op, xp, x: (op(x), op(x, lo=-0.555, hi=None)),
    ),
    Feature(
        "dtype",
        "A dtype from an attribute",
        "cast",
        [array("B", "N")],
        lambda xp, x, to: xp.astype(x, to),
        use=lambda op, xp, x: op(x, to=xp.float16),
    ),
    Feature(
        "integer",
        "Integers and bools",
        "masked",
        [array("B", "N"), held("B", "N", dtype="int32"), held("N", dtype="bool")],
        lambda xp, x, keep: xp.where(keep, x, -1),
        use=lambda op, xp, w, x, keep: (2 * w, op(x, keep)),
    ),
    Feature(
        "complex",
        "Complex numbers",
        "rotate",
        [array("B", "N", dtype="complex64"), array("N", dtype="complex64")],
        lambda xp, a, b: a * b,
    ),
    Feature(
        "clauses", "`autocast` and `shard`", "linear", [array("B", "K"), array("N", "K"), array("N")], linear
    ),
    Feature("saved", "A `saved` output", "sine", [array("B", "N")], lambda xp, x: xp.sin(x)),
    Feature(
        "early",
        "`saved ... for`",
        "dot",
        [array("N"), array("N")],
        lambda xp, x, w: (x * w).sum(),
        use=lambda op, xp, x, w: (op(x, w), op(x, xp.detach(w))),
    ),
    Feature(
        "hessian", "Derivatives that have derivatives", "exp", [array("B", "N")], lambda xp, x: xp.exp(x)
    ),
    Feature("no_tangent", "No tangent op", "reverse_only", [array("B", "N")], lambda xp, x: -x),
    Feature("no_backward", "No backward and no tangent op", "opaque", [array("B", "N")], lambda xp, x: -x),
    Feature(
        "partial",
        "Derivatives that omit an input",
        "scale",
        [array("B", "N"), held("N")],
        lambda xp, x, w: x * w,
    ),
    Feature(
        "omitted",
        "Differentiating by an input that the derivatives omit",
        "scale",
        [array("B", "N"), array("N")],
        lambda xp, x, w: x * w,
    ),
]
