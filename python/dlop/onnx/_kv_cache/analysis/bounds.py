"""Bounds on a tensor's elements, at any length, over one kind of pairs of a query and a key."""

import enum
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import RESHAPES, axis_map, sliced_axes
from dlop.onnx._kv_cache.analysis.intervals import (
    ANY,
    KEY,
    LARGEST_INTEGER,
    QUERY,
    RULES,
    TRUTH,
    Bounds,
    hull,
    point,
)
from dlop.onnx._kv_cache.shapes.sizes import fixed
from dlop.onnx._kv_cache.shapes.trials import Trials, operand, operands
from dlop.onnx._operators import Array

_MOVES = {*RESHAPES, "Expand", "Gather", "GatherElements", "GatherND", "Identity", "Tile", "Transpose"}


class Axes(NamedTuple):
    """Along which a tensor's index is the query's, and the key's. Without both, a bound holds everywhere."""

    query: int | None = None
    key: int | None = None


class Pairs(enum.Enum):
    LATER = enum.auto()
    """A query, and any key that comes after it."""
    OWN = enum.auto()
    """A query and its own key."""
    PADDING = enum.auto()
    """A query that is not padding, and an earlier key that is."""


_KEYS = {Pairs.LATER: KEY, Pairs.OWN: QUERY, Pairs.PADDING: Bounds(-1, -1, per_query=1, per_gap=-1)}
_ORDERS = {Pairs.LATER: np.greater, Pairs.OWN: np.equal, Pairs.PADDING: np.less}


class PairBounds:
    def __init__(
        self, trials: Trials, constant: Callable[[ir.Value], Array | None], pairs: Pairs, is_real: bool
    ) -> None:
        """`constant` gives the values of a tensor that no input changes. `is_real`: no query is padding."""
        self._trials, self._constant, self._pairs = trials, constant, pairs
        self._key, self._is_real = _KEYS[pairs], is_real
        self.of = functools.cache(self._of)
        self.reduced_masks: dict[ir.Node, None] = {}
        """The bounds hold only if each real token sees itself in the masks that these nodes reduce."""

    def _of(self, value: ir.Value, axes: Axes) -> Bounds:
        interface, node, dtype = self._trials.interface, value.producer(), self._trials[value].dtype
        if (array := self._constant(value)) is not None:
            return self._of_table(array, axes)
        if self._is_real and self._is_own_padding_flag(value, axes):
            return point(self._pairs == Pairs.OWN or axes.query in self._trials.sequence_axes(value))
        if value is interface.mask or value in interface.context_masks:
            return TRUTH
        bounds = self._of_output(node, axes) if node and not node.domain else ANY
        if dtype.is_integer():
            return bounds._replace(
                low=max(bounds.low, -LARGEST_INTEGER), high=min(bounds.high, LARGEST_INTEGER)
            )
        return TRUTH if bounds == ANY and dtype == ir.DataType.BOOL else bounds

    def _input(self, node: ir.Node, place: int, axes: Axes) -> Bounds:
        value = operand(node, place)
        kept = axis_map(node, place, self._trials) or {}
        if node.op_type == "Slice":
            kept |= {axis: axis for axis in self._cut_at_the_end(node)}
        sources = {to: axis for axis, to in kept.items() if self._trials[value].dims[axis] != fixed(1)}
        return self.of(value, Axes(*(None if axis is None else sources.get(axis) for axis in axes)))

    def _cut_at_the_end(self, node: ir.Node) -> list[int]:
        starts = self._constant(operand(node, 1))
        if starts is None or not self._trials.knows(node, 3, 4):
            return []
        steps = self._trials.parameter(node, "steps", 4) or [1] * len(starts)
        cuts = zip(sliced_axes(node, self._trials), starts, steps, strict=True)
        return [axis for axis, start, step in cuts if (start, step) == (0, 1)]

    def _of_output(self, node: ir.Node, axes: Axes) -> Bounds:
        def inputs(*places: int) -> list[Bounds]:
            return [self._input(node, place, axes) for place in places or (p for p, _ in operands(node))]

        match node.op_type:
            case name if name in _MOVES or name == "Slice":
                return self._input(node, 0, axes)
            case name if (name, len(node.inputs)) in RULES:
                return RULES[name, len(node.inputs)](*inputs())
            case name if name.startswith("Reduce"):
                return self._reduced_mask(node)
            case "Div" if self._trials[node.outputs[0]].dtype.is_floating_point():
                dividend, divisor = inputs()
                return dividend.times(point(1 / divisor.low)) if divisor.is_point() and divisor.low else ANY
            case "Concat":
                return hull(*inputs())
            case "ScatterND" if node.attributes.get_string("reduction", "none") == "none":
                return hull(*inputs(0, 2))
            case "ConstantOfShape":
                return self._of_table(self._trials.value(node.outputs[0], 0), Axes())
            case "Range":
                index = QUERY if axes.query == 0 else self._key if axes.key == 0 else Bounds(0, math.inf)
                start, step = inputs(0, 2)
                return start.plus(index.times(step))
            case "Trilu":
                return self._triangle(node, axes)
            case "Cast" | "CastLike" | "DequantizeLinear" | "QuantizeLinear":
                return self._converted(node, self._input(node, 0, axes))
        return ANY

    def _is_own_padding_flag(self, value: ir.Value, axes: Axes) -> bool:
        """Whether it holds each token's own entry of the input's mask, as `mask[batch, keys]` does."""
        trials, mask, steps = self._trials, self._trials.interface.mask, []
        along = trials.sequence_axes(value)
        if trials[value].reads != {mask} or len(along) != 1 or along[0] not in axes:
            return False
        while (node := value.producer()) and node.op_type in (*RESHAPES, "Cast", "Gather", "GatherND"):
            steps.append(node)
            value = operand(node, 0)
        if value is not mask:
            return False
        numbers = np.indices(trials[value].shape(0))[1]
        for node in reversed(steps):
            if node.op_type.startswith("Gather"):
                picks = operand(node, 1)
                if not (
                    taken := trials.run(node, {operand(node, 0): numbers, picks: trials.value(picks, 0)})
                ):
                    return False
                numbers = taken[0]
            numbers = numbers.reshape(trials[node.outputs[0]].shape(0))
        return bool((numbers == np.indices(numbers.shape)[along[0]]).all())

    def _triangle(self, node: ir.Node, axes: Axes) -> Bounds:
        kept, rank = self._input(node, 0, axes), len(self._trials[node.outputs[0]].dims)
        # The upper triangle has the elements whose column, less their row, is at least the diagonal.
        ahead = self._key.minus(QUERY)
        gap = {(rank - 2, rank - 1): ahead, (rank - 1, rank - 2): point(0).minus(ahead)}.get(axes, ANY)  # type: ignore[arg-type]
        diagonal = self.of(operand(node, 1), Axes()) if any(node.inputs[1:]) else point(0)
        compare = "GreaterOrEqual" if node.attributes.get_int("upper", 1) else "LessOrEqual"
        return RULES["Where", 3](RULES[compare, 2](gap, diagonal), kept, point(0))

    def _converted(self, node: ir.Node, source: Bounds) -> Bounds:
        """Each of these conversions keeps the order of numbers."""
        before, after = (self._trials[value].dtype for value in (operand(node, 0), node.outputs[0]))
        if after == ir.DataType.BOOL:
            return RULES["Not", 1](RULES["Equal", 2](source, point(0)))
        if node.op_type.startswith("Cast") and not before.is_floating_point() and after.bitwidth >= 32:
            return source
        known = {value: self._constant(value) for place, value in operands(node) if place}
        ends = np.array(source.flat()[:2])
        is_whole = not (before.is_floating_point() and after.is_floating_point())
        wraps = node.op_type.startswith("Cast") and after.is_integer() and np.abs(ends).max() > after.max
        is_per_channel = any(each is not None and each.size > 1 for each in known.values())
        if wraps or is_per_channel or (is_whole and not np.isfinite(ends).all()):
            return ANY
        with np.errstate(over="ignore"):
            results = self._trials.run(node, {operand(node, 0): ends.astype(before.numpy()), **known})
        return self._of_table(results[0], Axes()) if results else ANY

    def _reduced_mask(self, node: ir.Node) -> Bounds:
        """Models unmask a row that sees nothing, which no row of the trials does."""
        if len(self._trials.sequence_axes(operand(node, 0))) < 2:
            return ANY
        self.reduced_masks[node] = None
        seen = self._of_table(self._trials.value(node.outputs[0], 0), Axes())
        return seen._replace(high=math.inf) if node.op_type == "ReduceSum" and seen.high > seen.low else seen

    def _of_table(self, array: Array | None, axes: Axes) -> Bounds:
        if array is None:
            return ANY
        is_vector = axes.count(None) == 1 and array.size == max(array.shape)
        if is_vector and (array.ravel() == np.arange(array.size)).all():
            return QUERY if axes.key is None else self._key
        array = elements(array, axes, self._pairs)
        return Bounds(float(array.min()), float(array.max())).flat() if array.size else ANY


def elements(array: Array, axes: Axes, pairs: Pairs) -> Array:
    """Those of the pairs, or all of an array that lacks one of the axes."""
    if None in axes:
        return array
    square = np.moveaxis(array, axes, (0, 1))  # type: ignore[arg-type]
    queries, keys = np.arange(square.shape[0])[:, None], np.arange(square.shape[1])
    return np.asarray(square[_ORDERS[pairs](keys, queries)])
