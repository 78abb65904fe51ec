"""The slopes of a node's outputs from those of its inputs, by a rule for each operator."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import ELEMENTWISE, RESHAPES, axis_map
from dlop.onnx._kv_cache.analysis.other_sizes import Dependence, OtherSizes
from dlop.onnx._kv_cache.analysis.slopes import STEADY, UNKNOWN, Line, elementwise_slope
from dlop.onnx._kv_cache.analysis.windows import find_window
from dlop.onnx._kv_cache.shapes.sizes import LENGTHS, is_tokens
from dlop.onnx._kv_cache.shapes.trials import Trials, operand, operands
from dlop.onnx._operators import Array, is_plugin

_SIZES = {
    **dict.fromkeys((*RESHAPES, "Expand", "Split", "Tile"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "Shape", "Size"), (0,)),
    "Range": (1,),
    "Slice": (1, 2),
}


def data_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """The inputs that say what an output's elements are, and not just how many, with their places."""
    sizes = () if node.domain else _SIZES.get(node.op_type, ())
    return [(place, value) for place, value in operands(node) if place not in sizes]


def rounding(dtype: ir.DataType) -> float:
    """How uneven a table may be, as a part of its largest element."""
    return 2.0 ** (-7 if dtype.bitwidth == 16 else -21) * dtype.is_floating_point()


@dataclass
class Motion:
    node: ir.Node
    slope_of: Callable[[ir.Value], Array]
    others: OtherSizes
    trials: Trials
    longest: int
    even_tables: dict[tuple[ir.Value, int], ir.Node]
    """Gains each unloaded table, with an axis, that is taken to rise evenly."""

    def slopes(self) -> list[Array]:
        """One for each output, which it can be broadcast to."""
        node = self.node
        if node.op_type in ELEMENTWISE and not is_plugin(node):
            slope = self._elementwise()
        elif node.op_type == "Split" and not node.domain and self._keeps_axes():
            return self._moved(self._data)
        else:
            rule = _RULES.get("Reduce" if node.op_type.startswith("Reduce") else node.op_type)
            slope = rule(self) if rule and not node.domain else self._other()
        return [slope] * len(node.outputs)

    @property
    def _source(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def _data(self) -> dict[ir.Value, Array]:
        return {value: self.slope_of(value) for _, value in data_inputs(self.node)}

    def _is_steady(self) -> bool:
        return not any(slope.any() for slope in self._data.values())

    def _keeps_axes(self) -> bool:
        return all(
            axis in (axis_map(self.node, place, self.trials) or {})
            for place, value in operands(self.node)
            for axis in self.trials.sequence_axes(value)
        )

    def _other(self) -> Array:
        return STEADY if self._is_steady() and self._keeps_axes() else UNKNOWN

    def _moved(self, slopes: dict[ir.Value, Array]) -> list[Array]:
        """Runs an operator that only moves elements on their slopes."""
        node, trials = self.node, self.trials
        moved = {value for place, value in operands(node) if place == 0 or node.op_type == "Concat"}
        if any(slope.any() for value, slope in slopes.items() if value not in moved):
            return [UNKNOWN] * len(node.outputs)
        if not any(slope.any() for slope in slopes.values()):
            return [STEADY] * len(node.outputs)
        if any(self.others.change(value) for _, value in operands(node) if value not in moved):
            return [UNKNOWN] * len(node.outputs)
        known = {
            value: slopes[value] if value in moved else trials.value(value, 0) for _, value in operands(node)
        }
        return trials.run(node, known) or [UNKNOWN] * len(node.outputs)

    def _elementwise(self) -> Array:
        if self._is_steady():
            return STEADY
        trials, values = self.trials, [value for _, value in operands(self.node)]
        lines = [
            Line(self._known(v), self.slope_of(v), bool(trials.sequence_axes(v)), self.longest)
            for v in values
        ]
        slope = elementwise_slope(self.node, lines, trials[self.node.outputs[0]].dtype)
        # Slopes that cancel in the first trial, as those of B * T and 2 * T do, may not in another.
        moving = [self.slope_of(value) != 0 for value in values]
        unsure = sum(each & (self.others.of(value) > 0) for each, value in zip(moving, values, strict=True))
        return np.where((sum(moving) > 1) & (unsure > 0), UNKNOWN, slope)

    def _known(self, value: ir.Value) -> Array:
        """The first trial's elements, as far as they decide a slope for every batch and encoder."""
        if self.trials[value].reads or (array := self.trials.value(value, 0)) is None:
            return UNKNOWN
        trusted = Dependence.PRODUCT if self.node.op_type == "Mul" else Dependence.NONE
        return np.where(self.others.of(value) > trusted, UNKNOWN, array.astype(np.float64))

    def _measure(self) -> Array:
        output = self.node.outputs[0]
        slopes = [self.trials.slope(entry) for entry in self.trials.entries(output) or []]
        return np.reshape(slopes, self.trials[output].shape(0))

    def _range(self) -> Array:
        return UNKNOWN if self.slope_of(operand(self.node, 2)).any() else self.slope_of(self._source)

    def _reshape(self) -> Array:
        slope, output = self.slope_of(self._source), self.node.outputs[0]
        if not slope.any():
            return STEADY
        return self._uniform(slope.reshape(self.trials[output].shape(0)))

    def _uniform(self, slope: Array) -> Array:
        """An output's slope that varies along a sequence axis says nothing of later tokens."""
        axes = self.trials.sequence_axes(self.node.outputs[0])
        return slope if all(np.allclose(slope, slope.take([0], axis), atol=0) for axis in axes) else UNKNOWN

    def _move(self) -> Array:
        return self._moved(self._data)[0] if self._keeps_axes() else UNKNOWN

    def _concat(self) -> Array:
        """Along the tokens, only the last piece may grow: it would push any other aside."""
        axis = self.node.attributes.get_int("axis", 0)
        *earlier, last = (self.trials[value].dims[axis] for _, value in operands(self.node))
        if is_tokens(last) and not any(map(self.trials.grows, earlier)) and self._is_steady():
            return STEADY
        return self._move()

    def _cumulative_sum(self) -> Array:
        is_forward = not self.node.attributes.get_int("reverse")
        is_plain = all(
            is_tokens(self.trials[self._source].dims[a]) for a in self.trials.sequence_axes(self._source)
        )
        return STEADY if is_forward and is_plain and self._is_steady() else self._other()

    def _reduce(self) -> Array:
        """A causal mask may be reduced along its keys, as when a model looks for rows that see nothing."""
        trials, axes = self.trials, self.trials.sequence_axes(self._source)
        if len(axes) != 2 or axes[0] not in (axis_map(self.node, 0, trials) or {}) or not self._is_steady():
            return self._other()
        mask = trials.value(self._source, 0)
        if mask is not None and [mask.shape[axis] for axis in axes] == [LENGTHS[0]] * 2:
            square = np.moveaxis(mask, axes, (0, 1))
            later = square[np.triu_indices(LENGTHS[0], 1)]
            if (later == later[0]).all() and (square[0, 0] != later[0]).all():
                return STEADY if trials.agree(self.node.outputs[0]) else UNKNOWN
        return self._other()

    def _step(self, axis: int) -> Array:
        """The difference between neighbours in a table or a range, if it is the same all along the axis."""
        value = self._source
        while (node := value.producer()) and node.op_type in (*RESHAPES, "Cast", "Expand", "Identity"):
            value = operand(node, 0)
        is_table = not self.trials[value].reads and not self.trials.sequence_axes(value)
        if self.slope_of(value).any() if is_table else not (node and node.op_type == "Range"):
            return UNKNOWN
        if self.others.change(value if is_table or not node else operand(node, 2)):
            return UNKNOWN
        if (array := self.trials.value(self._source, 0)) is None:
            # The step of a table that was not loaded is unknown, so it passes only as a bias on the scores.
            self.even_tables.setdefault((self._source, axis), self.node)
            return np.array(1.0)
        if array.shape[axis] < 2:
            return UNKNOWN
        table = array.astype(np.float64)
        step = (table.take([-1], axis) - table.take([0], axis)) / (array.shape[axis] - 1)
        allowed = rounding(self.trials[self._source].dtype) * np.abs(table).max(axis, keepdims=True)
        is_even = np.abs(np.diff(table, axis=axis) - step) <= allowed
        return step if is_even.all() else UNKNOWN

    def _slice(self) -> Array:
        node, trials, slopes = self.node, self.trials, self._data
        if not trials.knows(node, 1, 2, 3, 4):
            return UNKNOWN if self.slope_of(operand(node, 1)).any() or not self._is_steady() else STEADY
        kept = axis_map(node, 0, trials) or {}
        for axis, shift in find_window(node, self.slope_of, trials).shifts.items():
            dim = trials[self._source].dims[axis]
            if trials.grows(dim) and not is_tokens(dim) and axis not in kept:
                return UNKNOWN
            # A start that is negative for another batch or encoder would count from the end.
            if trials.grows(dim) and axis not in kept and self.others.change(operand(node, 1)):
                return UNKNOWN
            if shift:
                slopes[self._source] = slopes[self._source] + shift * self._step(axis)
        (slope,) = self._moved(slopes)
        return self._uniform(slope) if slope.any() else STEADY

    def _gather(self) -> Array:
        node, trials, indices = self.node, self.trials, operand(self.node, 1)
        axis = node.attributes.get_int("axis", 0) % len(trials[self._source].dims)
        dim, picks = trials[self._source].dims[axis], trials.value(indices, 0)
        if not trials.grows(dim):
            is_fixed_choice = not trials[indices].reads and not trials.sequence_axes(indices)
            return self._move() if is_fixed_choice else self._other()
        if picks is None or self.slope_of(self._source).any():
            return STEADY if self._is_steady() else UNKNOWN
        if is_tokens(dim):
            if (self.others.of(indices) == Dependence.ANY).any():
                return UNKNOWN
            shift = self.slope_of(indices) + (picks < 0)
            is_vector = len(trials[self._source].dims) == 1
            if shift.any() and is_vector and not trials.sequence_axes(indices):
                return np.asarray(shift * self._step(axis).item())
            return UNKNOWN if shift.any() else STEADY
        # The tracer writes x[b, t] as flatten(x)[b * length + t].
        flatten = self._source.producer()
        if flatten and flatten.op_type in RESHAPES and trials[operand(flatten, 0)].dims[-1:] == (LENGTHS,):
            is_flat = trials[self._source].shape(0)[axis:] in ((dim[0],), (dim[0], 1))
            if (
                is_flat
                and picks.min(initial=0) >= 0
                and (self.slope_of(indices) == picks // LENGTHS[0]).all()
            ):
                return STEADY
        return UNKNOWN

    def _gather_at(self) -> Array:
        picks = self.trials.value(operand(self.node, 1), 0)
        counts_from_end = picks is not None and (picks < 0).any() and self.trials.sequence_axes(self._source)
        return STEADY if self._is_steady() and not counts_from_end else UNKNOWN

    def _fill(self) -> Array:
        return STEADY


_RULES: dict[str, Callable[[Motion], Array]] = {
    **dict.fromkeys(RESHAPES, Motion._reshape),
    **dict.fromkeys(("Shape", "Size"), Motion._measure),
    **dict.fromkeys(("Tile", "Transpose"), Motion._move),
    **dict.fromkeys(("GatherElements", "GatherND"), Motion._gather_at),
    **dict.fromkeys(("ConstantOfShape", "EyeLike"), Motion._fill),
    "Concat": Motion._concat,
    "CumSum": Motion._cumulative_sum,
    "Expand": lambda motion: motion.slope_of(motion._source),
    "Gather": Motion._gather,
    "Range": Motion._range,
    "Reduce": Motion._reduce,
    "Slice": Motion._slice,
}
