"""onnx.checker on a graph that takes its weights as inputs, and so at any size, reading none."""

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from dlop.onnx._refusal import UnsupportedModelError, refusing_invalid

_OLDEST_OPSET = 11


def accept(model: ir.Model) -> None:
    """Sorts a model that is to be rewritten, or refuses it."""
    if not model.graph.outputs:
        raise UnsupportedModelError("the model is empty: its graph has no outputs")
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    if (opset := model.opset_imports.get("", 0)) < _OLDEST_OPSET:
        raise UnsupportedModelError(f"the model's opset must be {_OLDEST_OPSET} or later; got {opset}")
    with refusing_invalid():
        model.graph.sort()  # ONNX Runtime takes nodes in any order, and its own tools leave them so.
    check(model, "the model")


def check(model: ir.Model, what: str) -> None:
    with refusing_invalid(what):
        onnx.checker.check_model(_without_weights(model))


def _without_weights(model: ir.Model) -> onnx.ModelProto:
    graph = model.graph
    weights = [value for value in graph.initializers.values() if not value.is_graph_input()]
    proto = onnx.ModelProto(ir_version=model.ir_version)
    proto.opset_import.extend(onnx.helper.make_opsetid(*opset) for opset in model.opset_imports.items())
    proto.functions.extend(map(ir.serde.serialize_function, model.functions.values()))
    proto.graph.name = graph.name or "graph"
    proto.graph.input.extend(map(ir.serde.serialize_value, [*graph.inputs, *weights]))
    proto.graph.output.extend(map(ir.serde.serialize_value, graph.outputs))
    for node in graph:
        if node.op_type == "Constant" and [a.type for a in node.attributes.values()] == [
            ir.AttributeType.TENSOR
        ]:
            outputs = [value.name or "" for value in node.outputs]
            proto.graph.node.add(op_type="Constant", name=node.name, domain=node.domain, output=outputs)
        else:
            ir.serde.serialize_node_into(proto.graph.node.add(), node)
    for nodes in (proto.graph.node, *(function.node for function in proto.functions)):
        _empty_external_tensors(nodes)
    return proto


def _empty_external_tensors(nodes: Iterable[onnx.NodeProto]) -> None:
    """The checker would look for their files."""
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        _empty_external_tensors(attribute.g.node)
        for tensor in (attribute.t, *attribute.g.initializer):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=[0]))
