"""Adds nodes to a graph, each only once, and sizes in terms of the cached model's inputs."""

import functools
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from dlop.onnx._kv_cache.shapes.interface import Interface
from dlop.onnx._kv_cache.shapes.sizes import Size

Branch: TypeAlias = Callable[[], list[ir.Value]]


class Builder:
    """Sizes are int64 tensors of one element. Nodes are appended, so the graph must be sorted afterwards."""

    def __init__(self, graph: ir.Graph, interface: Interface, past: ir.Value) -> None:
        self._graph = graph
        self._taken = {*ir.convenience.create_value_mapping(graph), *(node.name for node in graph)}
        self._numbers = count()
        self._made: dict[Hashable, ir.Value] = {}
        self.batch = self.dimension(interface.tokens, 0)
        self.new = self.dimension(interface.tokens, 1)
        self.past = self.dimension(past, 2)
        self._encoder_length = [self.dimension(*each) for each in interface.encoder_axes.items()][:1]
        self.total = self.op("Add", self.past, self.new)

    def op(self, op_type: str, *inputs: ir.Value, **attributes: int | str | tuple[int, ...]) -> ir.Value:
        key = (op_type, inputs, *attributes.items())
        if key not in self._made:
            self._made[key] = self._add(ir.node(op_type, inputs, attributes)).outputs[0]
        return self._made[key]

    def constant(self, values: npt.ArrayLike, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        array = np.array(values, dtype.numpy())
        key = (dtype, array.shape, array.tobytes())
        if key not in self._made:
            self._made[key] = self._add(ir.node("Constant", [], {"value": ir.tensor(array)})).outputs[0]
        return self._made[key]

    def copy(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Node:
        attributes = node.attributes.values()
        return self._add(
            ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=len(node.outputs))
        )

    def copy_among(self, node: ir.Node, copies: dict[ir.Value, ir.Value]) -> ir.Node:
        """A copy that takes the copies of its inputs, where they have any, and adds those of its outputs."""
        copy = self.copy(node, [value and copies.get(value, value) for value in node.inputs])
        copies.update(zip(node.outputs, copy.outputs, strict=True))
        return copy

    def choose(
        self, condition: ir.Value, then: Branch, otherwise: Branch, outputs: Sequence[ir.Value] | None = None
    ) -> ir.Node:
        """An If. What a branch's function builds goes into that branch."""
        branches = {"then_branch": self._branch(then), "else_branch": self._branch(otherwise)}
        results = len(branches["then_branch"].outputs)
        return self._add(ir.node("If", [condition], branches, num_outputs=results, outputs=outputs))

    def any_in_range(self, start: ir.Value, end: ir.Value, test: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """A Loop. Whether any of the flags is set that `test` builds for a size from `start` up to `end`."""
        number, goes_on, count = inputs = [
            ir.val(self._name("Loop"), dtype, ir.Shape([]))
            for dtype in (ir.DataType.INT64, ir.DataType.BOOL, ir.DataType.INT64)
        ]

        def body() -> list[ir.Value]:
            flags = self.cast(test(self.op("Add", start, number)), ir.DataType.INT64, ir.DataType.BOOL)
            return [goes_on, self.op("Add", count, self.op("ReduceSum", flags, keepdims=0))]

        trips, zero = self.reshape(self.op("Sub", end, start), []), self.constant(0)
        loop = ir.node(
            "Loop", [trips, self.constant(True, ir.DataType.BOOL), zero], {"body": self._branch(body, inputs)}
        )
        return self.op("Greater", self._add(loop).outputs[0], zero)

    def _branch(self, fill: Branch, inputs: Sequence[ir.Value] = ()) -> ir.Graph:
        outer, branch = (self._graph, self._made), ir.Graph(inputs, [], nodes=[], name="branch")
        self._graph, self._made = branch, dict(self._made)
        for value in fill():
            is_own = value.producer() and value.graph is branch and value not in branch.outputs
            branch.outputs.append(value if is_own else self._add(ir.node("Identity", [value])).outputs[0])
        self._graph, self._made = outer
        return branch

    def size(self, size: Size, length: ir.Value) -> ir.Value:
        factors = (
            [self.batch] * size.by_batch + [length] * size.by_length + self._encoder_length * size.by_encoder
        )
        if not factors:
            return self.constant([size.offset])
        if size.factor != 1:
            factors.append(self.constant([size.factor]))
        result = functools.reduce(functools.partial(self.op, "Mul"), factors)
        return self.op("Add", result, self.constant([size.offset])) if size.offset else result

    def vector(self, sizes: Sequence[ir.Value]) -> ir.Value:
        if len(sizes) < 2:
            return sizes[0] if sizes else self.constant([])
        return self.op("Concat", *sizes, axis=0)

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self.op("Reshape", value, self.constant(shape))

    def cast(self, value: ir.Value, dtype: ir.DataType, old: ir.DataType = ir.DataType.INT64) -> ir.Value:
        return value if dtype == old else self.op("Cast", value, to=dtype.value)

    def slice(self, value: ir.Value, axis: int, start: ir.Value, end: ir.Value) -> ir.Value:
        return self.op("Slice", value, start, end, self.constant([axis]))

    def count(self, start: ir.Value, end: ir.Value) -> ir.Value:
        return self.op("Range", self.reshape(start, []), self.reshape(end, []), self.constant(1))

    def dimension(self, value: ir.Value, axis: int) -> ir.Value:
        return self.op("Gather", self.op("Shape", value), self.constant([axis]))

    def _add(self, node: ir.Node) -> ir.Node:
        unnamed: list[ir.Node | ir.Value] = [node, *node.outputs]
        for named in unnamed:
            named.name = named.name or self._name(node.op_type)
        self._graph.append(node)
        return node

    def _name(self, op_type: str) -> str:
        names = (f"kv_cache/{op_type}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._taken)
