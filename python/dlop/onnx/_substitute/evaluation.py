"""Runs regions and calls for the search, in ONNX Runtime."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from dlop._core import dtypes
from dlop._core.errors import Error
from dlop._substitute.adapter import Array, Call
from dlop._substitute.graph import Node, Region, Sizes, Value
from dlop.onnx._substitute import behaviour
from dlop.onnx._substitute.dataflow import Step
from dlop.onnx._substitute.running import Loadable, Run
from dlop.onnx._substitute.terms import Term
from dlop.onnx._substitute.writing import WrittenCall

_IR_VERSION = 10
# A file has only its rounding of these. In f16 that is too coarse to pass for the same formula.
_FAMOUS = (math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715, 1.702, 1 / 6)
_UNROUNDED = {float(np.float16(number)): number for number in _FAMOUS}


class Evaluator:
    """The search's adapter. A region runs node by node, so ONNX Runtime can fuse nothing."""

    guards_sizes = False

    def __init__(self, opset: int, sizes: Sizes) -> None:
        self._opset, self._sizes = opset, sizes
        self._last_call: tuple[tuple[Region, Call, str | None], Run] | None = None

    def run(
        self,
        region: Region,
        inputs: Sequence[Array],
        wanted: Sequence[Value],
        sizes: Sizes,
        floats: str | None,
        cotangents: Sequence[Array] | None = None,
    ) -> list[Array]:
        known = {
            value: _held(array, value.dtype_with(floats))
            for value, array in zip(region.inputs, inputs, strict=True)
        }
        for node in region.nodes:
            results = _results(node, known, sizes, floats)
            known |= {value: np.asarray(results[value.source.index()]) for value in node.outputs}
        return [_widened(known[value]) for value in wanted]

    def call(
        self,
        region: Region,
        call: Call,
        inputs: Sequence[Array],
        floats: str | None,
        cotangents: Sequence[Array] | None = None,
    ) -> list[Array]:
        held = [value.dtype_with(floats) for value in region.inputs]
        if not self._last_call or self._last_call[0] != (region, call, floats):
            self._last_call = (region, call, floats), self._load(region, call, held)
        feeds = {f"input_{at}": _held(*each) for at, each in enumerate(zip(inputs, held, strict=True))}
        return [_widened(array) for array in self._last_call[1].run(feeds).values()]

    def _load(self, region: Region, call: Call, held: list[str]) -> Run:
        """The very nodes that the model would get."""
        inputs = [ir.val(f"input_{at}") for at in range(len(held))]
        written = WrittenCall(region, call, inputs, held, self._sizes, self._opset)
        written.name("call")
        library = call.op._library
        opsets = {"": self._opset, library.__name__: 1}
        graph = ir.Graph(inputs, written.outputs, nodes=written.nodes, opset_imports=opsets, name="call")
        model = ir.serde.serialize_model(ir.Model(graph, ir_version=_IR_VERSION)).SerializeToString()
        return Run("the op", Loadable(model, {}), [library], as_written=True)


def _held(array: Array, dtype: str) -> Array:
    return np.asarray(array, dtypes.to_numpy(dtype), order="C")


def _widened(array: Array) -> Array:
    return array.astype(np.float64, copy=False) if array.dtype.kind == "f" else array


def _term(term: Term, sizes: Sizes, floats: str | None) -> Array:
    array = term.at(sizes)
    if not floats or array.dtype.kind != "f":
        return array
    meant = [behaviour.as_meant(each) for each in array.ravel()]
    if array.dtype == np.float16:
        meant = [math.copysign(_UNROUNDED.get(abs(each), each), each) for each in meant]
    return _held(np.reshape(meant, array.shape), floats)


def _results(node: Node, known: dict[Value, Array], sizes: Sizes, floats: str | None) -> list[Array]:
    step: Step = node.source
    output, op_type = node.outputs[0], step.node.op_type
    if op_type == "ConstantOfShape":
        return [
            _held(np.full(output.shape_at(sizes), step.attributes.get("value", 0)), output.dtype_with(floats))
        ]
    operands = step.operands[:1] if op_type in ("Expand", "Reshape") else step.operands
    arrays = [
        known[each] if isinstance(each, Value) else None if each is None else _term(each, sizes, floats)
        for each in operands
    ]
    first = arrays[0]
    assert first is not None
    if op_type == "Reshape":
        return [first.reshape(output.shape_at(sizes))]
    if op_type == "Expand":
        return [_held(np.broadcast_to(first, output.shape_at(sizes)), output.dtype_with(floats))]
    if op_type in ("Cast", "CastLike", "Dropout", "Identity"):
        return [_held(first, output.dtype_with(floats))]
    if op_type in behaviour.LOSSES:
        labels = np.asarray(arrays[1])
        # ONNX leaves that undefined, where ONNX Runtime would count from the end.
        if ((labels < 0) & (labels != step.attributes.get("ignore_index"))).any():
            raise Error("a label is negative")
    if first.dtype == np.float64 and op_type in behaviour.IN_F64:
        return [behaviour.IN_F64[op_type](step.attributes, *arrays)]
    return step.operator.execute(arrays)
