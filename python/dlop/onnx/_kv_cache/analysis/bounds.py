"""Bounds on a tensor's elements, at any length, wherever the key comes later than the query."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import RESHAPES, axis_map, sliced_axes
from dlop.onnx._kv_cache.analysis.intervals import ANY, KEY, QUERY, RULES, TRUTH, Bounds, hull, point
from dlop.onnx._kv_cache.shapes.sizes import fixed
from dlop.onnx._kv_cache.shapes.trials import Trials, operand, operands
from dlop.onnx._operators import Array

_MOVES = {*RESHAPES, "Expand", "Gather", "GatherElements", "GatherND", "Identity", "Tile", "Transpose"}


class Axes(NamedTuple):
    """Along which a tensor's index is the query's, and the key's. Without both, a bound holds everywhere."""

    query: int | None = None
    key: int | None = None


class LaterBounds:
    def __init__(self, trials: Trials, constant: Callable[[ir.Value], Array | None]) -> None:
        """`constant` gives the values of a tensor that is the same for every input."""
        self._trials, self._constant = trials, constant
        self.of = functools.cache(self._of)

    def _of(self, value: ir.Value, axes: Axes) -> Bounds:
        interface, node = self._trials.interface, value.producer()
        if (array := self._constant(value)) is not None:
            return _of_table(array, axes)
        if value is interface.mask or value in interface.context_masks:
            return TRUTH
        bounds = self._of_output(node, axes) if node and not node.domain else ANY
        return TRUTH if bounds == ANY and self._trials[value].dtype == ir.DataType.BOOL else bounds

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
            case "Concat":
                return hull(*inputs())
            case "ScatterND" if node.attributes.get_string("reduction", "none") == "none":
                return hull(*inputs(0, 2))
            case "ConstantOfShape":
                return _of_table(self._trials.value(node.outputs[0], 0), Axes())
            case "Range":
                index = QUERY if axes.query == 0 else KEY if axes.key == 0 else Bounds(0, math.inf)
                start, step = inputs(0, 2)
                return start.plus(index.times(step))
            case "Trilu":
                return self._triangle(node, axes)
            case "Cast" | "CastLike" | "DequantizeLinear" | "QuantizeLinear":
                return self._converted(node, self._input(node, 0, axes))
        return ANY

    def _triangle(self, node: ir.Node, axes: Axes) -> Bounds:
        kept, rank = self._input(node, 0, axes), len(self._trials[node.outputs[0]].dims)
        # The upper triangle has the elements whose column, less their row, is at least the diagonal.
        gap = {(rank - 2, rank - 1): KEY.minus(QUERY), (rank - 1, rank - 2): QUERY.minus(KEY)}.get(axes, ANY)  # type: ignore[arg-type]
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
        if (is_whole and not np.isfinite(ends).all()) or any(np.size(each) > 1 for each in known.values()):  # type: ignore[arg-type]
            return ANY
        with np.errstate(over="ignore"):
            results = self._trials.run(node, {operand(node, 0): ends.astype(before.numpy()), **known})
        return _of_table(results[0], Axes()) if results else ANY

    def _reduced_mask(self, node: ir.Node) -> Bounds:
        """Models unmask a row that sees nothing. As in the trials, no real token is taken to have one."""
        if len(self._trials.sequence_axes(operand(node, 0))) < 2:
            return ANY
        seen = _of_table(self._trials.value(node.outputs[0], 0), Axes())
        return seen._replace(high=math.inf) if node.op_type == "ReduceSum" and seen.high > seen.low else seen


def later_elements(array: Array, axes: Axes) -> Array:
    square = np.moveaxis(array, axes, (0, 1))  # type: ignore[arg-type]
    return np.asarray(square[np.triu(np.ones(square.shape[:2], bool), 1)])


def _of_table(array: Array | None, axes: Axes) -> Bounds:
    if array is None:
        return ANY
    if None not in axes:
        array = later_elements(array, axes)
    elif axes != Axes() and array.size == max(array.shape) and (array.ravel() == np.arange(array.size)).all():
        return QUERY if axes.key is None else KEY
    return Bounds(float(array.min()), float(array.max())).flat() if array.size else ANY
