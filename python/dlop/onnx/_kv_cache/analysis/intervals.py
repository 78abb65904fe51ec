"""Interval arithmetic over all pairs of a query and a later key, which keeps track of the two indices."""

import math
from collections.abc import Callable
from typing import NamedTuple

LARGEST_INTEGER = 2.0**62
"""No size, position or count comes near it."""


class Bounds(NamedTuple):
    """A number from `low` to `high`, plus multiples of two counts that may be any from 0 on."""

    low: float
    high: float
    per_query: float = 0
    """For each token before the query."""
    per_gap: float = 0
    """For each token between the query and the key."""

    def flat(self) -> "Bounds":
        """Without the counts."""
        if any(map(math.isnan, self)):
            return ANY
        rates = self.per_query, self.per_gap
        down, up = (sum(end(rate, 0) for rate in rates) * LARGEST_INTEGER for end in (min, max))
        return Bounds(self.low + down, self.high + up)

    def is_point(self) -> bool:
        return self == point(self.low)

    def plus(self, other: "Bounds") -> "Bounds":
        return Bounds(*(a + b for a, b in zip(self, other, strict=True)))

    def minus(self, other: "Bounds") -> "Bounds":
        return self.plus(other.times(point(-1)))

    def times(self, other: "Bounds") -> "Bounds":
        a, b = (other, self) if self.is_point() else (self, other)
        if not b.is_point():
            a, b = a.flat(), b.flat()
        ends = [x * y if x and y else 0 for x in a[:2] for y in b[:2]]
        return Bounds(min(ends), max(ends), *(rate * b.low if rate else 0 for rate in a[2:]))


ANY, TRUTH = Bounds(-math.inf, math.inf), Bounds(0, 1)
QUERY, KEY = Bounds(0, 0, per_query=1), Bounds(1, 1, per_query=1, per_gap=1)


def point(value: float) -> Bounds:
    return Bounds(value, value)


def hull(*parts: Bounds) -> Bounds:
    return Bounds(min(part.flat().low for part in parts), max(part.flat().high for part in parts))


def _each_end(choose: Callable[[float, float], float]) -> Callable[[Bounds, Bounds], Bounds]:
    return lambda a, b: Bounds(*map(choose, a.flat()[:2], b.flat()[:2]))


def _not(a: Bounds) -> Bounds:
    return point(1).minus(a)


def _less(a: Bounds, b: Bounds) -> Bounds:
    gap = a.minus(b).flat()
    return Bounds(gap.high < 0, gap.low < 0)


def _where(condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
    return a if condition == point(1) else b if condition == point(0) else hull(a, b)


RULES: dict[tuple[str, int], Callable[..., Bounds]] = {
    **dict.fromkeys((("And", 2), ("Min", 2)), _each_end(min)),
    **dict.fromkeys((("Max", 2), ("Or", 2)), _each_end(max)),
    ("Add", 2): Bounds.plus,
    ("Equal", 2): lambda a, b: _not(_each_end(max)(_less(a, b), _less(b, a))),
    ("Greater", 2): lambda a, b: _less(b, a),
    ("GreaterOrEqual", 2): lambda a, b: _not(_less(a, b)),
    ("Less", 2): _less,
    ("LessOrEqual", 2): lambda a, b: _not(_less(b, a)),
    ("Mul", 2): Bounds.times,
    ("Neg", 1): point(0).minus,
    ("Not", 1): _not,
    ("Sub", 2): Bounds.minus,
    ("Where", 3): _where,
}
