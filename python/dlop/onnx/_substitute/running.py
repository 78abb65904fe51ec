"""Whole models in ONNX Runtime, without a copy of their weights."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from dlop._core.errors import Error
from dlop.library import Library
from dlop.onnx._files.storage import EditableModel
from dlop.onnx._operators import Array, stored_tensor
from dlop.onnx._sessions import Session

_SMALLEST_FED_BYTES = 1 << 16
_DRAWING = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


class Loadable(NamedTuple):
    model: Path | bytes
    weights: dict[str, Array]
    """Those that the model takes as inputs."""


def draws(node: ir.Node) -> bool:
    """Whether a standard node may draw random numbers."""
    if node.op_type == "Dropout" and len(node.inputs) > 2 and (training := node.inputs[2]):
        flag = stored_tensor(training)
        return flag is None or bool(flag.numpy().any())
    return node.op_type in _DRAWING


def unseeded(editable: EditableModel, plugins: Sequence[Library]) -> list[ir.Node]:
    """The nodes that would draw other numbers in each session."""
    random = {(lib.__name__, op.__name__) for lib in plugins for op in lib if op._forms[0]["draws"]}
    return [
        node
        for node in editable.nodes()
        if (draws(node) or (node.domain, node.op_type.removesuffix(".changing")) in random)
        and not {"seed", "key"} & node.attributes.keys()
    ]


def loadable(scratch: EditableModel, plugins: Sequence[Library]) -> Loadable:
    """Spoils `scratch`. Protobuf would copy the weights, and stop at 2 GiB, so large ones become inputs."""
    for node in unseeded(scratch, plugins):
        seed = zlib.crc32(str(node.outputs[0].name).encode()) >> 8
        name = "key" if node.domain else "seed"
        is_float = node.op_type in _DRAWING
        node.attributes[name] = ir.AttrFloat32(name, seed) if is_float else ir.AttrInt64(name, seed)
    graph, weights = scratch.model.graph, {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is None or isinstance(tensor, ir.ExternalTensor) or tensor.nbytes < _SMALLEST_FED_BYTES:
            continue
        if tensor.dtype.numpy().isbuiltin == 1 and not value.is_graph_output():
            weights[name] = tensor.numpy()
            del graph.initializers[name]
            value.const_value = None
            if not value.is_graph_input():
                graph.inputs.append(value)
    return Loadable(scratch.as_bytes(), weights)


class Run(Session):
    def __init__(self, label: str, source: Loadable, plugins: Sequence[Library], as_written: bool) -> None:
        super().__init__(label, source.model, plugins, as_written)
        self._weights = source.weights

    def run(self, feeds: dict[str, Array]) -> dict[str, Array]:
        return super().run(feeds | self._weights)

    def _failure(self, verb: str, error: Exception) -> Error:
        hint = " (--with Y.so gives it a plugin's ops)" * self._lacks_op(error)
        return Error(f"ONNX Runtime cannot {verb} {self._label}{hint}: {str(error).strip()}")
