"""The inputs on which a region and an op are compared."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dlop import _native
from dlop._core import dtypes
from dlop._core.errors import Error
from dlop._substitute import fitting
from dlop._substitute.adapter import Array, Call
from dlop._substitute.graph import Region, Sizes, Value


class Format(NamedTuple):
    unit: float  # the largest relative error of a rounding
    least: float  # below this, an error is an underflow
    most: float


FORMATS = {
    "f16": Format(2.0**-11, 2.0**-23, 65504.0),
    "bf16": Format(2.0**-8, 2.0**-120, 3.38e38),
    "f32": Format(2.0**-24, 2.0**-120, 3.4e38),
    "f64": Format(2.0**-53, 2.0**-1000, 1.79e308),
}
TAIL = 1e9  # a scale at which all spellings of a function have died away alike, and few have overflowed
_SCALES = 0.1, 1e-2, 1e-3, 1e-4, 1e-6, 1e-9, 1e-15, 4, 16, 100, 1e3, 1e4, 1e6, TAIL, 1e15
_FAR_SCALES = 1e-30, 1e30, 1e-100, 1e100
_SCALES_ALONE = 1e-3, 1e-7, 30, 1e4, TAIL, *_FAR_SCALES
_GRADIENTS_UP_TO = 1e6  # past it, the products in a backward overflow


@dataclass
class Trial:
    name: str  # completes "they differ ..."
    inputs: list[Array]
    sizes: Sizes
    scale: float = 1  # of the inputs that are furthest from 1
    gradient_scale: float | None = 1  # None if only values are compared
    is_ordinary: bool = False
    is_exact: bool = (
        False  # its numbers were chosen to meet a boundary, so moving them would change the trial
    )
    may_be_invalid: bool = False  # the region may refuse it
    forgives_nan: bool = False  # a row in which the region makes a NaN out of an infinity has no meaning


def rounded(array: Array, dtype: str) -> Array:
    """To the nearest number of that dtype, as a float64."""
    if dtype != "bf16":
        return np.asarray(array, dtypes.to_numpy(dtype)).astype(np.float64)
    fraction, exponent = np.frexp(array)
    return np.asarray(np.ldexp(np.round(fraction * 256) / 256, exponent))


def _body_numbers(call: Call, shapes: Sequence[fitting.Shape]) -> list[float]:
    """The constants in a generated op's formula."""
    params = call.op._forms[0]["inputs"]
    with contextlib.suppress(Error, TypeError):
        if _native.has_formula(call.op._handle) and all(call.inputs):
            pairs = zip(params, filter(None, call.inputs), strict=True)
            lengths = [fitting.shape_after(shapes[x.at], x.steps)[-1] if p["rank"] else -1 for p, x in pairs]
            attributes = [float(call.attributes[each["name"]]) for each in call.op._forms[0]["attributes"]]
            nodes, _, _ = _native.formula(call.op._handle, lengths, attributes)
            return [node[3] for node in nodes if node[3] is not None and node[3] not in lengths]
    return []


class Sampler:
    """Makes inputs for a region whose floats have the dtype `floats`, or their own."""

    def __init__(self, region: Region, sizes: Sizes, floats: str | None) -> None:
        self._region, self._sizes, self._floats = region, sizes, floats
        self.random = np.random.default_rng(0)
        self._float_places = [at for at, value in enumerate(region.inputs) if value.is_float]
        self._others = {value: self._small(value, sizes) for value in region.inputs if not value.is_float}
        most = min(
            (FORMATS[each.dtype_with(floats)].most for each in region.values if each.is_float), default=1e38
        )
        self._reach: float = most**0.87  # of the scales that are tried

    def _small(self, value: Value, sizes: Sizes) -> Array:
        """An integer may be an index, which a wrong op would follow out of bounds. So it starts as 0 or 1."""
        return self.random.integers(0, 2, value.shape_at(sizes)).astype(dtypes.to_numpy(value.dtype))

    def fit(self, value: Value, array: Array) -> Array:
        return rounded(array, value.dtype_with(self._floats)) if value.is_float else array

    def normal(self, value: Value, sizes: Sizes | None = None) -> Array:
        if not value.is_float:
            return self._others[value] if sizes is None else self._small(value, sizes)
        return np.asarray(self.random.standard_normal(value.shape_at(sizes or self._sizes)))

    def inputs(self, given: dict[int, Array], sizes: Sizes | None = None) -> list[Array]:
        """Normal numbers, but for the inputs that are given."""
        values = enumerate(self._region.inputs)
        return [self.fit(each, given[at] if at in given else self.normal(each, sizes)) for at, each in values]

    def _draws(self, places: Sequence[int]) -> Iterator[tuple[int, Array]]:
        return ((at, self.normal(self._region.inputs[at])) for at in places)

    def fractions(self, sizes: Sizes | None = None) -> list[Array]:
        """For a region with a logarithm or a root."""
        draws = {at: self.normal(self._region.inputs[at], sizes) for at in self._float_places}
        return self.inputs({at: 0.5 + 0.45 * np.tanh(x) for at, x in draws.items()}, sizes)

    def ordinary(self) -> Iterator[Trial]:
        count = max(math.prod(value.shape_at(self._sizes)) for value in self._region.inputs)
        for _ in range(min(1 + 1000 // max(count, 1), 8)):
            yield Trial("on ordinary inputs", self.inputs({}), self._sizes, is_ordinary=True)
        yield Trial("on inputs between 0 and 1", self.fractions(), self._sizes, is_ordinary=True)

    def integers(self, call: Call) -> Iterator[Trial]:
        """Indices up to each size, and each int that the region or the op names. Masks of one value."""
        sizes = {size for value in self._region.values for size in value.shape_at(self._sizes)}
        named = [each for each in (*self._region.numbers, *call.attributes.values()) if type(each) is int]
        for at, value in enumerate(self._region.inputs):
            if value.is_float:
                continue
            small = self._others[value]
            cases = {"all 0": np.zeros_like(small), "all 1": np.ones_like(small)}
            if value.dtype != "bool":
                for size in sorted({*sizes, 1000} - {0}):
                    cases[f"up to {size - 1}"] = size - 1 - self.random.integers(0, size, small.shape) * small
                some = np.arange(small.size).reshape(small.shape) % 2 == 0
                for number in dict.fromkeys([-1, *(n + step for n in named for step in (0, -1, 1))]):
                    cases[f"{number} in places"] = np.where(some, np.array(number), small)
                cases |= {f"all {number}": np.full(small.shape, number) for number in named}
            for name, array in cases.items():
                inputs = self.inputs({at: np.asarray(array).astype(small.dtype)})
                yield Trial(
                    f"where {value.dtype} inputs are {name}", inputs, self._sizes, may_be_invalid=True
                )

    def _scaled(self, name: str, given: dict[int, Array], scale: float) -> Trial:
        inputs, has_gradient = self.inputs(given), 1 / _GRADIENTS_UP_TO <= scale <= _GRADIENTS_UP_TO
        return Trial(name, inputs, self._sizes, scale, 1 if has_gradient else None)

    def _reaches(self, scale: float) -> bool:
        return 1 / self._reach <= scale <= self._reach

    def about(self, scale: float) -> Trial:
        given = {at: x * scale for at, x in self._draws(self._float_places)}
        return self._scaled(f"on inputs of about {scale:g}", given, scale)

    def scales(self) -> Iterator[Trial]:
        places = self._float_places
        yield from map(self.about, filter(self._reaches, _SCALES + _FAR_SCALES))
        for scale, at in itertools.product(filter(self._reaches, _SCALES_ALONE), places * (len(places) > 1)):
            given = {at: x * scale for at, x in self._draws([at])}
            yield self._scaled(f"where one input is about {scale:g}", given, scale)
        for scale in filter(self._reaches, (1e-3, 3, 1e3)):
            given = {at: np.abs(x) * scale for at, x in self._draws(places)}
            yield self._scaled(f"on positive inputs of about {scale:g}", given, scale)
        for at, x in self._draws(places if self._reaches(TAIL) else ()):  # where a bare exp does not overflow
            given = {at: np.where(self.random.random(x.shape) < 0.5, x, -TAIL * np.abs(x))}
            yield self._scaled(f"where half of an input is about {-TAIL:g}", given, TAIL)
        for at, x in self._draws(places):
            yield self._scaled("where an input is near 300, and varies by 1", {at: x + 300}, 300)
        for scale in 1e-4, 1e3:
            yield Trial(
                f"for a gradient of about {scale:g}", self.inputs({}), self._sizes, gradient_scale=scale
            )

    def _points(self, call: Call) -> list[list[float]]:
        """Where either side may do something special, in groups of like size: at and between constants."""
        shapes = [value.shape_at(self._sizes) for value in self._region.inputs]
        edges = [edge.threshold for node in self._region.nodes for edge in node.edges]
        named: tuple[Any, ...] = (
            *self._region.numbers,
            *edges,
            *call.attributes.values(),
            *_body_numbers(call, shapes),
        )
        numbers = {abs(float(n)) for n in named if type(n) in (int, float) and self._reaches(abs(n))} | {1.0}
        points = numbers | {1 / each for each in numbers}
        for a, b in itertools.combinations(sorted(numbers), 2):
            points |= {(a + b) / 2, b - a, a + b, b / a} if b < 1e3 * a else set()
        groups = itertools.groupby(sorted(filter(self._reaches, points)), lambda n: round(math.log(n, 64)))
        return [list(group) for _, group in groups]

    def special(self, call: Call) -> Iterator[Trial]:
        def exact(name: str, given: dict[int, Array], scale: float = 1) -> Trial:
            trial = self._scaled(name, given, scale)
            trial.is_exact = True
            return trial

        places = self._float_places
        subsets = [places] + [[at] for at in places] * (len(places) > 1)
        for some in subsets:
            yield exact("on zeros", {at: x * 0 for at, x in self._draws(some)})
        yield exact("on small whole numbers", {at: np.round(x * 2) for at, x in self._draws(places)})
        for group in self._points(call):
            points = np.concatenate([group, np.negative(group)])
            name = f"at {group[0]:g}" if len(group) == 1 else f"at points from {group[0]:g} to {group[-1]:g}"
            for some in subsets:
                fewest = min(math.prod(self._region.inputs[at].shape_at(self._sizes)) for at in some)
                for start in range(0, len(points), max(fewest // 2, 1))[:8]:
                    given = {
                        at: self._among(x * group[0], np.roll(points, -start)) for at, x in self._draws(some)
                    }
                    yield exact(name, given, group[-1])

    def _among(self, array: Array, points: Array) -> Array:
        """With the points in half of the places."""
        flat = np.array(array).reshape(-1)
        places = self.random.permutation(flat.size)[: (flat.size + 1) // 2]
        flat[places] = np.resize(points, len(places))
        return flat.reshape(np.shape(array))

    def non_finite(self) -> Iterator[Trial]:
        for number, at in itertools.product((math.nan, -math.inf, math.inf), self._float_places):
            array = np.array(self.normal(self._region.inputs[at]))
            array.flat[self.random.integers(0, array.size, 3)] = number
            name, inputs = f"where an input has {number}", self.inputs({at: array})
            yield Trial(name, inputs, self._sizes, gradient_scale=None, forgives_nan=math.isinf(number))

    def at(self, sizes: Sizes, is_positive: bool) -> Trial:
        shapes = ", ".join(str(list(value.shape_at(sizes))) for value in self._region.inputs)
        inputs = self.fractions(sizes) if is_positive else self.inputs({}, sizes)
        # The gradient of a norm over one element or two is nothing but cancellation.
        is_short = any(each.shape[-1:] in ((1,), (2,)) for each in inputs if each.dtype == np.float64)
        name = f"on inputs of shapes {shapes}"
        return Trial(name, inputs, sizes, gradient_scale=None if is_short else 1, may_be_invalid=True)
