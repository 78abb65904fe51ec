"""A dynamically quantised model's dequantised form: the same weights, with activations left as floats."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from dlop.onnx._files.storage import ModelFile

_FLOAT = ir.DataType.FLOAT

# For each product: the operator for floats, and the places of each factor's zero point and of what follows.
_PRODUCTS: dict[str, tuple[str, tuple[int | None, int], dict[int, str]]] = {
    "ConvInteger": ("Conv", (2, 3), {}),
    "DynamicQuantizeMatMul": ("MatMul", (None, 3), {2: "Mul", 4: "Add"}),
    "MatMulInteger": ("MatMul", (2, 3), {}),
    "MatMulIntegerToFloat": ("MatMul", (4, 5), {2: "Mul", 3: "Mul", 6: "Add"}),
}


def dequantized(path: Path) -> bytes:
    file = ModelFile(path)
    file.model.graph.sort()
    floats: set[ir.Value] = set()
    for node in list(file.nodes()):
        if node.op_type == "DynamicQuantizeLinear":
            _skip_quantization(node, floats)
        elif node.op_type == "DynamicQuantizeMatMul" or not floats.isdisjoint(node.inputs[:2]):
            _take_floats(node, floats)
    return file.as_bytes()


def _skip_quantization(node: ir.Node, floats: set[ir.Value]) -> None:
    tape = ir.tape.Tape()
    scale, zero = (tape.op("Constant", [], {"value": ir.tensor(np.float32(number))}) for number in (1, 0))
    results = [tape.op("Identity", node.inputs), scale, zero]
    floats.add(results[0])
    _replace(node, tape, results)


def _take_floats(node: ir.Node, floats: set[ir.Value]) -> None:
    tape, inputs = ir.tape.Tape(), dict(enumerate(node.inputs))

    def centred(place: int, zero_place: int | None) -> ir.Value:
        value = tape.op("Cast", [inputs[place]], {"to": _FLOAT.value})
        zero = None if zero_place is None else inputs.get(zero_place)
        return tape.op("Sub", [value, tape.op("Cast", [zero], {"to": _FLOAT.value})]) if zero else value

    if node.op_type in _PRODUCTS:
        op_type, zeros, following = _PRODUCTS[node.op_type]
        result = tape.op(op_type, [centred(*each) for each in enumerate(zeros)], node.attributes)
        for place, op_type in following.items():
            result = tape.op(op_type, [result, inputs[place]]) if inputs.get(place) else result
        _replace(node, tape, [result])
    elif node.op_type == "DequantizeLinear":
        _replace(node, tape, [tape.op("Mul", [centred(0, 2), inputs[1]])])
    elif node.op_type not in ("Shape", "Size"):  # It only moves the quantised elements.
        floats.update(node.outputs)
        for output in node.outputs:
            output.type = None


def _replace(node: ir.Node, tape: ir.tape.Tape, results: list[ir.Value]) -> None:
    assert node.graph is not None
    for new in (each for each in tape.nodes if each.outputs[0] not in results):
        new.outputs[0].name = f"{node.outputs[0].name}/dequantized_{tape.nodes.index(new)}"
    for old in node.outputs:
        old.dtype = _FLOAT
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, results)
