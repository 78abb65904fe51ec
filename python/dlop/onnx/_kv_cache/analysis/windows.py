"""Where a Slice's window lies at any length, and up to which length it does not meet an edge."""

import math
from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import sliced_axes
from dlop.onnx._kv_cache.analysis.slopes import ENDLESS
from dlop.onnx._kv_cache.shapes.sizes import LENGTHS
from dlop.onnx._kv_cache.shapes.trials import Trials, operand
from dlop.onnx._operators import Array


class Window(NamedTuple):
    shifts: dict[int, float]
    """For each sliced axis, how far the first element moves with each further token."""
    longest: int
    """Past this length a bound meets or leaves an edge, as that of `x[-32:]` does at 32."""


class _Index(NamedTuple):
    value: int
    slope: float = 0


def find_window(node: ir.Node, slope_of: Callable[[ir.Value], Array], trials: Trials) -> Window:
    dims = trials[operand(node, 0)].dims
    starts, ends = (
        list(map(_Index, trials.parameter(node, name, place) or [], slope_of(operand(node, place)).flat))
        for place, name in ((1, "starts"), (2, "ends"))
    )
    steps = trials.parameter(node, "steps", 4) or [1] * len(starts)
    shifts, edges = {}, _Edges()
    for axis, start, end, step in zip(sliced_axes(node, trials), starts, ends, steps, strict=True):
        size = _Index(dims[axis][0], trials.slope(dims[axis]))
        top = size if step > 0 else _Index(size.value - 1, size.slope)
        shifts[axis] = edges.clamp(edges.wrap(start, size), _Index(0), top).slope
        edges.clamp(edges.wrap(end, size), _Index(0 if step > 0 else -1), top)
    return Window(shifts, edges.longest)


class _Edges:
    """Takes ONNX's decisions on an index as in the first trial, and notes how long they all hold."""

    def __init__(self) -> None:
        self.longest = ENDLESS

    def wrap(self, index: _Index, size: _Index) -> _Index:
        if index.value >= 0:
            self._holds(_Index(0), index)
            return index
        self._holds(index, _Index(-1))
        return _Index(index.value + size.value, index.slope + size.slope)

    def clamp(self, index: _Index, bottom: _Index, top: _Index) -> _Index:
        if math.isnan(index.slope):
            return index
        _, raised = self._ordered(index, bottom)
        lowered, _ = self._ordered(raised, top)
        return lowered

    def _ordered(self, a: _Index, b: _Index) -> tuple[_Index, _Index]:
        low, high = sorted((a, b))
        self._holds(low, high)
        return low, high

    def _holds(self, low: _Index, high: _Index) -> None:
        if low.slope > high.slope:
            room = int((high.value - low.value) // (low.slope - high.slope))
            self.longest = min(self.longest, LENGTHS[0] + room)
