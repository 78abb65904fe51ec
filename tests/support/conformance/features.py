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
    # Arrays that the model closes over, by format. `use` takes them by these names.
    constants: dict[str, np.ndarray] = field(default_factory=dict)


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
    index = xp.where(x > 0)[0]
    return x[index], xp.astype(index, xp.int32)


def accumulate(xp, total, x):
    total += x
    return total


def remember(xp, state, x):
    y = (state + 0) * x
    state += xp.detach(x)
    return y, state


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
        "`...` that broadcasts, and a backward with a backward",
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
    Feature("dependent", "A size that depends on the data", "positives", [array("N")], positives),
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
        "A variadic input, with `each`",
        "concat",
        [array("B", "N"), array("B", 3)],
        lambda xp, xs, axis: xp.concatenate(xs, axis),
        use=lambda op, xp, a, b: op([a, b, a], axis=1),
    ),
    Feature(
        "lists",
        "A variadic output",
        "numbered",
        [array("B", "N"), array("B", 3)],
        lambda xp, xs: [(n + 2) * x for n, x in enumerate(xs)],
        use=lambda op, xp, a, b: op([a, b]),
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
    Feature("state", "A `mut` input, with a backward", "remember", [held("N"), array("N")], remember),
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
    Feature("no_backward", "No backward", "opaque", [array("B", "N")], lambda xp, x: -x),
    Feature(
        "partial",
        "A backward that omits an input",
        "scale",
        [array("B", "N"), held("N")],
        lambda xp, x, w: x * w,
    ),
    Feature(
        "omitted",
        "The gradient of that input",
        "scale",
        [array("B", "N"), array("N")],
        lambda xp, x, w: x * w,
    ),
]
