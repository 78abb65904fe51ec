"""Narrows what is computed for all tokens, cached and new, to the rows of the new ones.

The narrowing is pushed towards the inputs as far as it goes, so that a step builds one row of the
mask and not the whole square.
"""

import numpy as np
import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import axis_map, sliced_axes
from dlop.onnx._kv_cache.analysis.tokens import Span
from dlop.onnx._kv_cache.refusal import refusal
from dlop.onnx._kv_cache.rewriting.builder import Builder
from dlop.onnx._kv_cache.shapes.sizes import LENGTHS, Dim, Size, is_fixed
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials, operand, operands
from dlop.onnx._operators import is_plugin
from dlop.onnx._refusal import describe

_DEEPEST_PUSH = 150
_TARGET = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1}


class Rows:
    def __init__(self, builder: Builder, trials: Trials) -> None:
        self._build = builder
        self._trials = trials
        self._narrowed: dict[tuple[ir.Value, Span], ir.Value] = {}
        # The input holds only the new tokens' positions. Its other uses will be given those of all tokens.
        if positions := trials.interface.positions:
            self._narrowed[positions, Span(1)] = builder.op("Identity", positions)

    def of(self, value: ir.Value, span: Span, depth: int = 0) -> ir.Value:
        if (value, span) not in self._narrowed:
            node = value.producer()
            if self._trials[value].dims[span.axis] != LENGTHS:
                rows = self._of_merged_axis(value, span)
            elif node and depth < _DEEPEST_PUSH and self._can_push(node, span.axis):
                copy = self._build.copy(node, self.inputs(node, span, depth + 1))
                self._name_lookup(copy, node)
                rows = copy.outputs[node.outputs.index(value)]
            else:
                rows = self._build.slice(value, span.axis, self._build.past, self._build.total)
            self._narrowed[value, span] = rows
        return self._narrowed[value, span]

    @property
    def made(self) -> dict[ir.Value, ir.Value]:
        """All rows so far, each with the tensor that it is a part of."""
        return {rows: value for (value, _), rows in self._narrowed.items()}

    def inputs(self, node: ir.Node, span: Span, depth: int = 0) -> list[ir.Value | None]:
        """The inputs on which the node yields only the new tokens, along `span` of its output."""
        build, trials = self._build, self._trials
        inputs = list(node.inputs)
        for place, value in operands(node):
            if trials[value].kind == Kind.AUXILIARY:
                for axis in self._sources(node, place, span.axis):
                    inputs[place] = self.of(value, Span(axis, span.step), depth)
        if node.domain:
            return inputs

        rank = len(trials[node.outputs[0]].dims)
        if node.op_type in _TARGET:
            inputs[_TARGET[node.op_type]] = self._target(node, span.axis)
        elif node.op_type == "Trilu" and span.axis >= rank - 2:
            diagonal = inputs[1] if any(inputs[1:]) else None
            shift = "Add" if span.axis == rank - 2 else "Sub"
            inputs[1:] = [build.op(shift, diagonal or build.constant(0), build.reshape(build.past, []))]
        elif node.op_type == "Slice" and self._slices_table(node, span.axis):
            inputs[1] = self._shift("Add", node, inputs[1], sliced_axes(node, trials).index(span.axis))
        elif node.op_type == "ScatterND" and span.axis < trials[operand(node, 1)].dims[-1][0]:
            inputs[1] = self._shift("Sub", node, inputs[1], span.axis)
        return inputs

    def size(self, dim: Dim, length: ir.Value) -> ir.Value:
        size = self._trials.fit(dim)
        if size is None:
            raise refusal(f"a size is {list(dim)} for {list(LENGTHS)} tokens, which follows no linear rule")
        return self._build.size(size, length)

    def tensor(self, like: ir.Value, entries: list[Dim], length: ir.Value) -> ir.Value:
        """A small tensor of sizes, for that many tokens."""
        build, facts = self._build, self._trials[like]
        sizes = build.vector([self.size(entry, length) for entry in entries])
        return build.cast(
            sizes if len(facts.dims) == 1 else build.reshape(sizes, facts.shape(0)), facts.dtype
        )

    def _name_lookup(self, copy: ir.Node, node: ir.Node) -> None:
        """A lookup in a table of positions fails past its end, and a runtime then shows the node's name."""
        if node.op_type != "Gather" or len(self._trials.sequence_axes(operand(node, 1))) != 1:
            return
        if (table := self._trials[operand(node, 0)]).kind == Kind.CONSTANT:
            rows = table.shape(0)[node.attributes.get_int("axis", 0)]
            copy.name = (
                f"The KV cache is full: a position lies past the {rows} rows of the table that "
                f"{describe(node)} reads ({copy.name})"
            )

    def _shape(self, dims: tuple[Dim, ...], narrowed: int) -> ir.Value:
        build = self._build
        lengths = (build.new if axis == narrowed else build.total for axis in range(len(dims)))
        return build.vector(list(map(self.size, dims, lengths)))

    def _sources(self, node: ir.Node, place: int, axis: int) -> list[int]:
        axes = axis_map(node, place, self._trials) or {}
        return [each for each in self._trials.sequence_axes(operand(node, place)) if axes.get(each) == axis]

    def _can_push(self, node: ir.Node, axis: int) -> bool:
        if is_plugin(node) or axis_map(node, 0, self._trials) is None:
            return False
        if node.op_type in ("ConstantOfShape", "Expand") or (
            node.op_type == "Slice" and self._slices_table(node, axis)
        ):
            return True
        return any(self._sources(node, place, axis) for place, _ in operands(node))

    def _slices_table(self, node: ir.Node, axis: int) -> bool:
        """Whether the node takes consecutive rows, one for each token, from a table of fixed size."""
        trials = self._trials
        if not is_fixed(trials[operand(node, 0)].dims[axis]) or not trials.knows(node, 3, 4):
            return False
        return all(step == 1 for step in trials.parameter(node, "steps", 4) or [])

    def _shift(self, op_type: str, node: ir.Node, indices: ir.Value | None, component: int) -> ir.Value:
        """Moves one component, on the last axis of the node's second input, by the cache's length."""
        assert indices is not None
        build, facts = self._build, self._trials[operand(node, 1)]
        shift = build.op("Mul", build.past, build.constant(np.arange(facts.dims[-1][0]) == component))
        return build.op(op_type, indices, build.cast(shift, facts.dtype))

    def _target(self, node: ir.Node, axis: int) -> ir.Value:
        build, trials = self._build, self._trials
        target, facts = operand(node, _TARGET[node.op_type]), trials[node.outputs[0]]
        if (entries := trials.entries(target)) is None:
            return self._shape(facts.dims, axis)
        place = axis - len(facts.dims) + len(entries)
        if place < 0 or not trials.grows(entries[place]):
            return target
        if not facts.guessed and all(map(trials.fit, facts.dims)):
            return self._shape(facts.dims, axis)
        is_narrowed = build.constant(np.arange(len(entries)) == place, ir.DataType.BOOL)
        return build.op("Where", is_narrowed, self.size(entries[place], build.new), target)

    def _of_merged_axis(self, value: ir.Value, span: Span) -> ir.Value:
        build, dims = self._build, self._trials[value].dims
        inner = (span.step, *dims[span.axis + 1 :])
        sizes = [
            build.size(Size(-1), build.total),
            *(self.size(dim, build.total) for dim in (LENGTHS, *inner)),
        ]
        rows = build.slice(build.op("Reshape", value, build.vector(sizes)), 1, build.past, build.total)
        return build.op("Reshape", rows, self._shape(dims, span.axis))
