"""A model as a function of arrays, the transforms that wrap it, and the frameworks that run it."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from toolchain import source_of

import dlop
from conformance.features import Array, Feature

# A tracer sees the first sizes, and must serve the second too. No two names have one size, or a fixed one.
TRACED_SIZES = {"B": 4, "N": 8, "K": 12, "V0": 2, "V1": 3}
SIZES = {"B": 6, "N": 10, "K": 14, "V0": 2, "V1": 3}
DYNAMIC = [name for name in SIZES if SIZES[name] != TRACED_SIZES[name]]

# What NumPy, PyTorch and JAX all have.
COMMON_NAMES = ["arange", "asarray", "concatenate", "diag", "exp", "sin", "where"]
COMMON_NAMES += ["complex64", "float16", "float32", "int32", "int64"]


@functools.cache
def library():
    return dlop.library.compile(source_of("conformance"))


@dataclass(frozen=True)
class Program:
    run: Callable  # from arrays to a tuple of arrays
    inputs: list[Array]

    def but(self, run):
        return replace(self, run=run)

    @property
    def differentiated(self):
        return tuple(at for at, each in enumerate(self.inputs) if each.differentiated)

    def mapped_inputs(self):
        """The inputs with one more dimension, at the end."""
        name = "V1" if "V0" in self.inputs[0].dims else "V0"
        return [replace(each, dims=(*each.dims, name)) for each in self.inputs]

    def values(self, sizes):
        """NumPy inputs. Floats are distinct, of both signs, and between 0.25 and 1 in size."""
        rng = np.random.default_rng(0)

        def value(each):
            shape = [sizes.get(dim, dim) for dim in each.dims]
            if each.dtype in ("int32", "bool"):
                return rng.integers(0, 3, shape).astype(each.dtype)
            x = rng.permutation(np.linspace(0.25, 1, np.prod(shape))).reshape(shape)
            x = x * np.exp(1j * rng.normal(size=shape)) if each.dtype == "complex64" else x
            # Each entry of a mapped input has the same signs, so that sizes which depend on them agree.
            signs = [
                1 if str(dim).startswith("V") else size for dim, size in zip(each.dims, shape, strict=True)
            ]
            return (x * rng.choice([-1, 1], signs)).astype(each.dtype)

        return [value(each) for each in self.inputs]


@dataclass(frozen=True)
class Transform:
    apply: Callable[[Program], Program]
    # Expected values come from the reference without the transforms that must change nothing.
    changes_values: bool = True
    keeps_order: bool = True  # in memory


@dataclass(frozen=True)
class Target:
    """One way into a framework. A chain is a tuple of its transforms' names, outermost first."""

    name: str
    xp: object
    op: Callable  # op(lib, name) gives a function with a reference's conventions
    transforms: dict[str, Transform] = field(default_factory=dict)
    chains: list[tuple] = field(default_factory=lambda: [()])
    reference: Callable = lambda xp, lib, feature: functools.partial(feature.reference, xp)
    constant: Callable = dlop.Constant  # marks an array as one
    strides: Callable | None = None  # of an array, where the framework has them
    # By a feature's name: an op of the framework that has the feature too, where the reference does not.
    peers: dict[str, Feature] = field(default_factory=dict)
    quick_shares: tuple = (1, 0.02)  # of the single transforms and of the pairs, which run without --full
    sizes: tuple = (SIZES,)  # of each run
    context: Callable = contextlib.nullcontext  # around each cell
    speed_up: Callable = lambda run: run  # for the runs that give expected values
    wait: Callable = lambda: None  # until calls have had their effects


def singles(names):
    return [(), *((name,) for name in names)]


def pairs(names):
    return [*singles(names), *itertools.product(names, repeat=2)]


def leaves(result):
    if isinstance(result, tuple | list):
        return tuple(leaf for item in result for leaf in leaves(item))
    return () if result is None else (result,)


def loss(xp, outputs):
    """Its gradient differs from element to element, and depends on the inputs."""
    total = 0
    for y in outputs:
        for part in (y.real, y.imag) if y.dtype == xp.complex64 else (y,):
            if part.dtype not in (xp.int32, xp.int64):
                wide = xp.astype(part, xp.float32)
                total = total + (wide * (0.125 * wide + 0.5)).sum()
    return total


def substituted(values, places, others):
    merged = list(values)
    for at, other in zip(places, others, strict=True):
        merged[at] = other
    return merged


def form_of(op):
    return op._forms[0]


def returning_written(function, form):
    """An op that writes in place, with its `mut` inputs after its outputs."""
    written = [at for at, param in enumerate(form["inputs"]) if param["mut"]]
    if not written:
        return function
    return lambda *inputs, **attributes: (function(*inputs, **attributes), *(inputs[at] for at in written))
