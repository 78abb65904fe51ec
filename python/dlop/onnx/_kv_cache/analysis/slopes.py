"""How much each element of a tensor changes when one more token follows: its slope.

A slope of 0 means that the element is the same at every length. NaN means that it follows no straight line,
or none that can be proved. A slope is held for the elements of the first trial, and is the same all along a
sequence axis, so it holds for those of a longer sequence too. This module has the elementwise operators.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dlop.onnx._kv_cache.shapes.sizes import LENGTHS
from dlop.onnx._operators import Array

ENDLESS = 2**31 - 1
"""A length that no sequence reaches. Exporters write this, or more, for a slice without an end."""

UNKNOWN = np.array(np.nan)
STEADY = np.array(0.0)
MASKED = -1e4


class Line(NamedTuple):
    """An operand. Its value is NaN where the sizes alone do not decide it."""

    value: Array
    slope: Array
    is_per_token: bool
    longest: int = ENDLESS
    """The most tokens that the cached model takes."""

    def minus(self, other: "Line") -> "Line":
        is_per_token = self.is_per_token or other.is_per_token
        longest = min(self.longest, other.longest)
        return Line(self.value - other.value, self.slope - other.slope, is_per_token, longest)

    def signs(self) -> tuple[Array, Array]:
        """At the shortest length and the longest. Later tokens have values that no trial shows."""
        value = UNKNOWN if self.is_per_token else self.value
        first, last = (np.sign(value + self.slope * (length - LENGTHS[0])) for length in (1, self.longest))
        return first, last

    def times(self, slope: Array) -> Array:
        return np.where(slope == 0, 0, slope * (UNKNOWN if self.is_per_token else self.value))

    @property
    def masks(self) -> bool:
        """Whether it is what hides a score, so that the score's slope no longer matters."""
        return not self.slope.any() and bool((self.value <= MASKED).all())


_ZERO = Line(STEADY, STEADY, is_per_token=False)


def elementwise_slope(node: ir.Node, lines: list[Line], dtype: ir.DataType) -> Array:
    """For a node of which some operand is not steady, and whose output has that type."""
    with np.errstate(all="ignore"):
        if node.op_type in ("Cast", "CastLike"):
            return _cast(lines[0], dtype)
        if node.op_type == "Div":
            return _quotient(lines[0], lines[1], dtype)
        is_bias = dtype.is_floating_point() and any(line.is_per_token for line in lines)
        if node.op_type in ("Max", "Where") and is_bias and any(line.masks for line in lines):
            return np.asarray(sum(line.slope for line in lines))
        rule = _RULES.get((node.op_type, len(lines)))
        return rule(*lines) if rule and not node.domain else UNKNOWN


def _steady_if(condition: Array) -> Array:
    return np.where(condition, STEADY, UNKNOWN)


def _cast(line: Line, dtype: ir.DataType) -> Array:
    if dtype == ir.DataType.BOOL:
        return _equal(line, _ZERO)
    return line.slope if dtype.is_floating_point() else _whole(line.slope)


def _whole(slope: Array) -> Array:
    return np.where(slope % 1 == 0, slope, UNKNOWN)


def _product(a: Line, b: Line) -> Array:
    return np.where(a.slope * b.slope == 0, a.times(b.slope) + b.times(a.slope), UNKNOWN)


def _quotient(a: Line, b: Line, dtype: ir.DataType) -> Array:
    by_constant = Line(1 / b.value, b.slope, b.is_per_token).times(a.slope)
    slope = np.where(b.slope == 0, by_constant, _steady_if(a.times(b.slope) == b.times(a.slope)))
    if dtype.is_floating_point():
        return slope
    # A remainder is dropped towards zero, and so the other way once the sign has changed.
    is_exact = (b.value == 1) | (a.value % b.value == 0) & (not a.is_per_token)
    return np.where(is_exact | (slope == 0), _whole(slope.round(9)), UNKNOWN)


def _equal(a: Line, b: Line) -> Array:
    gap = a.minus(b)
    first, last = gap.signs()
    return _steady_if((gap.slope == 0) | (first * last > 0))


def _less(a: Line, b: Line) -> Array:
    gap = a.minus(b)
    first, last = gap.signs()
    return _steady_if((gap.slope == 0) | ((first < 0) & (last < 0)) | ((first >= 0) & (last >= 0)))


def _larger(a: Line, b: Line) -> Array:
    gap = a.minus(b)
    lowest, highest = np.minimum(*gap.signs()), np.maximum(*gap.signs())
    return np.where((gap.slope == 0) | (lowest >= 0), a.slope, np.where(highest <= 0, b.slope, UNKNOWN))


def _choice(condition: Line, a: Line, b: Line) -> Array:
    taken = UNKNOWN if condition.is_per_token else condition.value
    slope = np.where((a.slope == b.slope) | (taken == 1), a.slope, np.where(taken == 0, b.slope, UNKNOWN))
    return np.asarray(condition.slope + slope)


_RULES: dict[tuple[str, int], Callable[..., Array]] = {
    ("Abs", 1): lambda a: _larger(a, _ZERO.minus(a)),
    ("Add", 2): lambda a, b: a.slope + b.slope,
    ("Equal", 2): _equal,
    ("Greater", 2): lambda a, b: _less(b, a),
    ("GreaterOrEqual", 2): _less,
    ("Identity", 1): lambda a: a.slope,
    ("Less", 2): _less,
    ("LessOrEqual", 2): lambda a, b: _less(b, a),
    ("Max", 2): _larger,
    ("Min", 2): lambda a, b: -_larger(_ZERO.minus(a), _ZERO.minus(b)),
    ("Mul", 2): _product,
    ("Neg", 1): lambda a: -a.slope,
    ("Sub", 2): lambda a, b: a.slope - b.slope,
    ("Where", 3): _choice,
}
