"""Inputs on which a model runs, at several sizes, made from what its file declares."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from dlop._core.errors import ArgumentError, Error
from dlop.onnx._operators import Array
from dlop.onnx._refusal import UnsupportedModelError

_MOST_ELEMENTS = 1 << 23
_CHANNELS = 3
T = TypeVar("T")


class Example(NamedTuple):
    label: str
    feeds: dict[str, Array]


class _Plan(NamedTuple):
    batch: int
    length: int
    past: int
    stretch: int = 1
    """For the sizes that the user gives. Only if the model then fails are they taken to be fixed."""


class _Guess(NamedTuple):
    """A file does not say which of its dynamic sizes must be equal, nor how small they may be."""

    apart: str
    """Which sizes differ from the others: those of each "name", the "encoder"'s, or "none"."""
    scale: int
    batch: int


def find_examples(
    graph: ir.Graph, sizes: Mapping[str, int], run: Callable[[dict[str, Array]], T]
) -> list[tuple[Example, T]]:
    """The examples that `run` takes, each with its result. It refuses one by raising an `Error`."""
    maker = _Maker(graph, sizes)
    tried: set[str] = set()
    failures: list[str] = []

    def attempts(guess: _Guess, *plans: _Plan) -> Iterator[tuple[Example, T]]:
        for plan in plans:
            shapes = maker.shapes(guess, plan)
            label = _label(shapes)
            if label in tried or (tried and max(map(math.prod, shapes.values())) > _MOST_ELEMENTS):
                continue
            tried.add(label)
            example = Example(label, maker.feeds(shapes, plan))
            try:
                yield example, run(example.feeds)
            except Error as error:
                failures.append(f"with {label}, {error}")

    for scale, batch, apart in itertools.product((1, 8, 32, 512), (2, 1), ("name", "encoder", "none")):
        guess = _Guess(apart, scale, batch)
        if found := list(attempts(guess, _Plan(batch, 7, 5))):
            found += list(attempts(guess, _Plan(3, 4, 9))) or attempts(
                guess, _Plan(3, 7, 5), _Plan(batch, 4, 9)
            )
            found += attempts(guess, _Plan(1, 1, 6), _Plan(1, 70 if scale == 1 else 14, 0))
            found += attempts(guess, _Plan(batch, 7, 5, stretch=2))
            return found
    raise UnsupportedModelError(
        f"found no inputs on which the model runs: {failures[0]}. "
        "If a dynamic size must have a certain value, give it by its name, as in --size height=224"
    )


def _label(shapes: dict[ir.Value, list[int]]) -> str:
    hidden = list(filter(_is_cache, shapes))[1:]
    return (
        ", ".join(f"{value.name} {shape}" for value, shape in shapes.items() if value not in hidden)
        or "no inputs"
    )


def _is_cache(value: ir.Value) -> bool:
    return str(value.name).startswith("past") and len(value.shape or ()) > 2


def _has(value: ir.Value, word: str) -> bool:
    return word in str(value.name).lower()


class _Maker:
    def __init__(self, graph: ir.Graph, sizes: Mapping[str, int]) -> None:
        self._inputs = [value for value in graph.inputs if not value.is_initializer()]
        self._given = dict(sizes)
        self._has_cache = any(map(_is_cache, self._inputs))
        self._has_decoder = any(_has(value, "decoder_input") for value in self._inputs)
        for value in self._inputs:
            if not isinstance(value.type, ir.TensorType) or value.shape is None:
                raise UnsupportedModelError(
                    f"the input {value.name!r} must be declared as a tensor with a shape"
                )
        names = {str(dim) for value in self._inputs for dim in value.shape or () if not isinstance(dim, int)}
        for name, size in self._given.items():
            if name not in names:
                raise ArgumentError(
                    f"the model's inputs have no dynamic size {name!r}; "
                    f"they have {', '.join(sorted(names)) or 'none'}"
                )
            if not isinstance(size, int) or size < 0:
                raise ArgumentError(f"the size {name!r} must be an integer of at least 0; got {size!r}")

    def shapes(self, guess: _Guess, plan: _Plan) -> dict[ir.Value, list[int]]:
        named, length = (
            {name: size * plan.stretch for name, size in self._given.items()},
            plan.length * guess.scale,
        )

        def by_role(value: ir.Value, axis: int, rank: int) -> int:
            if axis == 0 and rank > 1:
                return plan.batch
            if (
                axis == 1
                and rank > 3
                and guess.apart != "name"
                and not _is_cache(value)
                and not _has(value, "mask")
            ):
                return _CHANNELS
            return length + 4 * guess.scale * (self._is_encoders(value) and guess.apart != "none")

        def size(value: ir.Value, axis: int, dim: ir.SymbolicDim) -> int:
            rank = len(value.shape or ())
            if dim.value in self._given:
                return named[dim.value]
            if axis and _is_cache(value):
                return by_role(value, axis, rank) * bool(plan.past) if _has(value, "encoder") else plan.past
            if self._has_cache and axis == rank - 1 and _has(value, "mask") and not self._is_encoders(value):
                return plan.past + length
            if dim.value is None:
                return by_role(value, axis, rank)
            if dim.value not in named:
                own = _evaluated(dim, named) or by_role(value, axis, rank)
                while guess.apart == "name" and own in named.values() and not _evaluated(dim, named):
                    own += 2 * guess.scale
                named[dim.value] = own
            return named[dim.value]

        return {
            value: [
                dim if isinstance(dim, int) else size(value, axis, dim)
                for axis, dim in enumerate(value.shape or ())
            ]
            for value in self._inputs
        }

    def feeds(self, shapes: dict[ir.Value, list[int]], plan: _Plan) -> dict[str, Array]:
        random = np.random.default_rng(plan)
        past = plan.past * self._has_cache

        def array(value: ir.Value, shape: list[int]) -> Array:
            assert value.dtype is not None
            made: Array
            if _has(value, "mask"):
                made = np.ones(shape)
            elif value.dtype.is_floating_point():
                made = random.standard_normal(shape)
            elif _has(value, "position") and shape:
                made = np.broadcast_to(past + np.arange(shape[-1]), shape)
            elif _has(value, "use_cache"):
                made = np.full(shape, past > 0)
            else:
                made = random.integers(_rows_looked_up(value), size=shape)
            return np.array(made, value.dtype.numpy(), order="C")

        return {str(value.name): array(value, shape) for value, shape in shapes.items()}

    def _is_encoders(self, value: ir.Value) -> bool:
        return _has(value, "encoder") or (self._has_decoder and not _has(value, "decoder"))


def _evaluated(dim: ir.SymbolicDim, named: dict[str, int]) -> int | None:
    """For a size such as `2*length`."""
    try:
        size = None if str(dim.value).isidentifier() else dim.evaluate(named)
    except ValueError:  # A name may be any text.
        return None
    return size if isinstance(size, int) else None


def _rows_looked_up(value: ir.Value) -> int:
    """Of the smallest table that the integers index, or the least that any vocabulary has."""
    tables = [use.node.inputs[0] for use in value.uses() if (use.node.op_type, use.idx) == ("Gather", 1)]
    rows = [
        min(each.const_value.shape.numpy()[:1]) for each in tables if each and each.const_value is not None
    ]
    return min(rows, default=2)
