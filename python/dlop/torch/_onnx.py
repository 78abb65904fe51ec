"""Lets torch.onnx.export write an operator as the custom node that dlop.onnxruntime runs.

The exporter's table of translations takes a second to import, so operators wait here until it is in use.
"""

import gc
import importlib.abc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import Any

import numpy as np
import torch

from dlop import _bridges
from dlop._core.errors import ArgumentError
from dlop._core.op import Op
from dlop._variadic import spread
from dlop.torch._primitive import MaybeTensor, Primitive

_TABLE = "torch.onnx._internal.exporter._torchlib.ops"
_waiting: list[tuple[Any, Op]] = []


class _OnImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != _TABLE:
            return None
        sys.meta_path.remove(self)
        _enter_waiting()
        return None


def _is_exporting() -> bool:
    return _TABLE in sys.modules and torch.onnx.is_in_onnx_export()


def add(operators: Sequence[tuple[Any, Op]]) -> None:
    _waiting.extend(operators)
    if _TABLE in sys.modules:
        _enter_waiting()
    elif not any(isinstance(finder, _OnImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _OnImport())


def _enter_waiting() -> None:
    from torch.onnx._internal.exporter._registration import ONNXRegistry
    from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl

    # A direct call may register its library in mid-export, when the exporter has already copied the table.
    referrers = gc.get_referrers(ONNXRegistry) if _is_exporting() else []
    copies = [each for each in referrers if type(each) is ONNXRegistry]
    while _waiting:
        operator, op = _waiting.pop()
        names = [argument.name for argument in operator._schema.arguments]

        def translate(*positional: Any, _op: Op = op, _names: list[str] = names, **named: Any) -> Any:
            return _translate(_op, dict(zip(_names, positional, strict=False)) | named)

        onnx_impl(operator, no_compile=True)(translate)
        for copy in copies:
            copy.register_op(operator, translate)


def check_expressible(
    primitive: Primitive, inputs: Sequence[MaybeTensor], outputs: Sequence[MaybeTensor]
) -> None:
    """Refuses while the model is traced, since the exporter fails on such calls before translating them."""
    if not _is_exporting():
        return
    form = primitive.form(inputs)
    params = spread(form["inputs"], len(inputs)) + spread(form["outputs"], len(outputs))
    refusal = f"{primitive.name}: ONNX cannot express it, since"
    for tensor, param in zip((*inputs, *outputs), params, strict=True):
        if param["mut"]:
            raise ArgumentError(f"{refusal} it writes '{param['name']}' and a node's inputs never change")
        if param["format"] != "dense":
            raise ArgumentError(
                f"{refusal} '{param['name']}' is sparse and a custom node's tensors are dense"
            )
        if tensor is not None and tensor.is_complex():
            raise ArgumentError(f"{refusal} '{param['name']}' is complex, which ONNX Runtime lacks")
    if all(param["saved"] for param in form["outputs"]):
        raise ArgumentError(f"{refusal} it has no output, and a node without one is dropped")


def _attribute(kind: str, value: Any) -> Any:
    """In ONNX's own type where the bridge reads that back exactly, and otherwise as text."""
    if kind == "dtype":
        return int(value)
    value = _bridges.plain_value(kind, value)
    items = value if isinstance(value, tuple) else (value,)
    with np.errstate(over="ignore"):
        rounded = kind.startswith("float") and any(float(str(np.float32(x))) != x for x in items)
    if rounded or not items or kind.startswith("str"):
        return _bridges.as_text(value)
    numbers = [int(x) if isinstance(x, bool) else x for x in items]
    return numbers if isinstance(value, tuple) else numbers[0]


def _attributes(op: Op, arguments: dict[str, Any]) -> dict[str, Any]:
    attributes = {}
    for attribute in op._forms[0]["attributes"]:
        name, value = attribute["name"], arguments.get(attribute["name"])
        if value is not None:
            attributes[name] = _attribute(attribute["type"], value)
    if (key := arguments.get("key")) is not None:
        if key[2] != 0:
            raise ArgumentError(f"{op.__name__}: ONNX cannot express a 'key' whose first element is not 0")
        attributes["key"] = list(key[:2])
    return attributes


def _present(op: Op, arguments: dict[str, Any]) -> list[bool]:
    """For each output of the node, whether these inputs produce it."""

    def type_of(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [type_of(each) for each in value]
        return value.dtype.numpy(), [size if isinstance(size, int) else str(size) for size in value.shape]

    form = op._forms[0]
    given = {name: value for name, value in arguments.items() if value is not None and name != "key"}
    given |= {p["name"]: type_of(given[p["name"]]) for p in form["inputs"] if p["name"] in given}
    given |= {
        a["name"]: given[a["name"]].numpy()
        for a in form["attributes"]
        if a["type"] == "dtype" and a["name"] in given
    }
    shown = [param for param in form["outputs"] if not param["saved"]]
    types = op.infer(**given)
    if shown[-1]["variadic"] and len(shown) > 1:
        raise ArgumentError(f"{op.__name__}: PyTorch's ONNX exporter cannot take a list beside other outputs")
    return [each is not None for each in (types if len(shown) > 1 or shown[-1]["variadic"] else [types])]


def _translate(op: Op, arguments: dict[str, Any]) -> Any:
    import onnx_ir as ir
    from torch.onnx._internal.exporter import _core, _tensors

    form = op._forms[0]
    inputs: list[Any] = []
    for param in form["inputs"]:
        value: Any = arguments.get(param["name"])
        inputs += value if param["variadic"] else [value]
    while inputs and inputs[-1] is None:
        inputs.pop()

    attributes = ir.convenience.convert_attributes(_attributes(op, arguments))
    present = _present(op, arguments)
    tracer: Any = _core.current_tracer
    # The exporter names all that it is given, so an absent output is kept out of the node.
    results = [_tensors.SymbolicTensor(tracer.opset) for _ in present]
    outputs = [value if there else ir.Value(name="") for value, there in zip(results, present, strict=True)]
    domain = op.__qualname__.partition(".")[0]
    tracer.nodes.append(ir.Node(domain, op.__name__, inputs, attributes, outputs=outputs, version=1))
    return results if len(results) > 1 or form["outputs"][-1]["variadic"] else results[0]
