"""A call as ONNX nodes, and a region as the body that its node keeps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from dlop import _bridges
from dlop._core import dtypes, rules
from dlop._substitute import fitting
from dlop._substitute.adapter import Call, Reshape, Rows, Step, Total, Transpose
from dlop._substitute.graph import Region, Sizes, Window
from dlop.onnx._bodies import declare_ranks
from dlop.onnx._substitute.terms import Terms

_END = np.iinfo(np.int64).max
_FIRST_WITH_ALLOWZERO = 14


def data_type(name: str) -> ir.DataType:
    return ir.DataType.from_numpy(dtypes.to_numpy(name))


class WrittenCall:
    """The op's `node`, among the `nodes` that lead from the region's `inputs` to its `outputs`."""

    def __init__(
        self,
        region: Region,
        call: Call,
        inputs: Sequence[ir.Value],
        held: Sequence[str],
        sizes: Sizes,
        opset: int,
    ) -> None:
        """`held` are the dtypes of the inputs."""
        self.nodes: list[ir.Node] = []
        self._inputs, self._opset = inputs, opset
        shapes = [value.shape_at(sizes) for value in region.inputs]
        declare_ranks(
            inputs, [(data_type(dtype), len(shape)) for dtype, shape in zip(held, shapes, strict=True)]
        )

        self._taken: list[ir.Value | None] = []
        for each in call.inputs:
            value = each and self._cast(inputs[each.at], held[each.at], each.dtype)
            if each and value:
                for done, step in enumerate(each.steps):
                    rank = len(fitting.shape_after(shapes[each.at], each.steps[:done]))
                    value = self._step(value, step, each.dtype, rank)
                rank = len(fitting.shape_after(shapes[each.at], each.steps))
                declare_ranks([value], [(data_type(each.dtype), rank)])
            self._taken.append(value)

        types = fitting.output_types(call.op, call.inputs, call.attributes, shapes)
        assert types is not None
        self.node = self._plugin_node(call, types)
        self.outputs = []
        for each in call.outputs:
            dtype, shape = types[each.at]
            result = self.node.outputs[each.at]
            for step in each.steps:
                result = self._step(result, step, dtype, len(shape))
            self.outputs.append(self._cast(result, dtype, each.dtype))

    def name(self, prefix: str) -> None:
        for number, node in enumerate(self.nodes):
            node.name = prefix if node is self.node else f"{prefix}/{node.op_type}_{number}"
            for place, value in enumerate(node.outputs):
                value.name = f"{node.name}_output_{place}"

    def _plugin_node(self, call: Call, types: list[Any]) -> ir.Node:
        op, plain = call.op, rules.plain_attributes(call.op._handle, call.attributes)
        attributes = {name: _bridges.as_onnx(value) for name, value in plain.items() if value is not None}
        declared = op._forms[0]["attributes"]
        if none := [
            each["name"] for each in declared if plain[each["name"]] is None and each["default"] is not None
        ]:
            attributes["dlop.none"] = " ".join(none)
        if absent := [place for place, made in enumerate(types) if made is None]:
            attributes["dlop.absent"] = absent
        inputs = list(self._taken)
        while inputs[-1] is None:
            inputs.pop()
        node = ir.node(op.__name__, inputs, attributes, domain=op._library.__name__, num_outputs=len(types))
        for value, made in zip(node.outputs, types, strict=True):
            if made:
                declare_ranks([value], [(data_type(made[0]), len(made[1]))])
        self.nodes.append(node)
        return node

    def _op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        self.nodes.append(ir.node(op_type, inputs, attributes))
        return self.nodes[-1].outputs[0]

    def _constant(self, values: object, dtype: str = "i64") -> ir.Value:
        return self._op("Constant", value=ir.tensor(np.array(values, dtypes.to_numpy(dtype))))

    def _cast(self, value: ir.Value, old: str, new: str) -> ir.Value:
        return value if old == new else self._op("Cast", value, to=data_type(new).value)

    def _slice(self, value: ir.Value, axis: int, start: int, end: int) -> ir.Value:
        return self._op("Slice", value, *(self._constant([each]) for each in (start, end, axis)))

    def _reshape(self, value: ir.Value, sizes: list[ir.Value], infers: bool) -> ir.Value:
        target = self._op("Concat", *sizes, axis=0) if sizes else self._constant([])
        literal = {"allowzero": 1} if not infers and self._opset >= _FIRST_WITH_ALLOWZERO else {}
        return self._op("Reshape", value, target, **literal)

    def _step(self, value: ir.Value, step: Step, dtype: str, rank: int) -> ir.Value:
        match step:
            case Window(axis, start, stop):
                return self._slice(value, axis, start or 0, _END if stop is None else stop)
            case Transpose():
                return self._op("Transpose", value, perm=[1, 0])
            case Rows(wanted) if wanted >= rank:
                return self._op("Expand", value, self._constant([1] * wanted))
            case Rows(wanted):
                kept = self._slice(self._op("Shape", value), 0, rank - wanted + 1, _END)
                return self._reshape(value, [self._constant([-1]), kept] if wanted else [], infers=True)
            case Reshape(shape):
                return self._reshape(value, [self._size(each) for each in shape], infers=-1 in shape)
            case Total():
                return self._total(value, step, dtype)

    def _size(self, size: int | tuple[int, int]) -> ir.Value:
        if isinstance(size, int):
            return self._constant([size])
        return self._op("Gather", self._op("Shape", self._inputs[size[0]]), self._constant([size[1]]))

    def _total(self, value: ir.Value, total: Total, dtype: str) -> ir.Value:
        if total.labels is None:
            return self._op("ReduceMean" if total.mean else "ReduceSum", value, keepdims=0)
        labels = self._taken[total.labels]
        assert labels is not None
        is_ignored = self._op("Equal", self._cast(labels, "", "i64"), self._constant(total.ignored))
        summed = self._op(
            "ReduceSum", self._op("Where", is_ignored, self._constant(0, dtype), value), keepdims=0
        )
        count = self._op("ReduceSum", self._cast(self._op("Not", is_ignored), "bool", "i64"), keepdims=0)
        return self._op("Div", summed, self._cast(count, "i64", dtype)) if total.mean else summed


def body_of_call(region: Region, call: Call, written: WrittenCall, terms: Terms) -> onnx.FunctionProto | None:
    """The region as a function with the node's inputs and outputs. None if more than casts lie between."""
    node = written.node
    if fitting.num_steps(call) or len(call.outputs) != len(node.outputs):
        return None
    body = onnx.FunctionProto(input=[f"input_{place}" for place in range(len(node.inputs))])
    names: dict[ir.Value, str] = {}
    own = {each.source.node for each in region.nodes}

    def add(op_type: str, inputs: list[str], **attributes: Any) -> str:
        body.node.append(onnx.helper.make_node(op_type, inputs, [f"value_{len(body.node)}"], **attributes))
        return str(body.node[-1].output[0])

    def named(value: ir.Value) -> str:
        if value in names:
            return names[value]
        if value in terms and not terms[value].symbols:
            return names.setdefault(
                value, add("Constant", [], value=onnx.numpy_helper.from_array(terms[value].example))
            )
        maker = value.producer()
        if maker is None or not (maker in own or value in terms):
            raise LookupError(value.name)
        inputs = [named(each) if each else "" for each in maker.inputs]
        outputs = [f"value_{len(body.node)}_{place}" for place in range(len(maker.outputs))]
        attributes = map(ir.serde.serialize_attribute, maker.attributes.values())
        body.node.add(op_type=maker.op_type, input=inputs, output=outputs, attribute=attributes)
        names.update(zip(maker.outputs, outputs, strict=True))
        return names[value]

    for formal, operand in zip(body.input, call.inputs, strict=False):
        if operand:
            value = region.inputs[operand.at]
            is_cast = operand.dtype != value.dtype
            names[value.source] = (
                add("Cast", [formal], to=data_type(value.dtype).value) if is_cast else formal
            )
    for operand, value in sorted(zip(call.outputs, region.outputs, strict=True), key=lambda pair: pair[0].at):
        try:
            result = named(value.source)
        except LookupError:  # It reads a size from a tensor that the op does not take.
            return None
        made = node.outputs[operand.at].dtype
        assert made is not None
        body.output.append(result if made == data_type(value.dtype) else add("Cast", [result], to=made.value))
    return body
