"""Lets torch.onnx.export write an operator as the custom node that dlop.onnxruntime runs.

The exporter traces every program once more to decompose it. In that trace an operator gives way to one of
torch.onnx.ops, which stands for any node. So the exporter needs to know nothing of dlop.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, get_proxy_mode

from dlop import _bridges
from dlop._core import dtypes, rules, shapes
from dlop.torch import _formula, _private, _public, _shapes
from dlop.torch._primitive import MaybeTensor, Primitive, as_tensor, is_changing
from dlop.torch._runtime import ArgumentError


def _is_exporting() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def add(primitive: Primitive, operator: Any, owner: torch.library.Library) -> None:
    """`operator` is the public one, or the twin that an earlier export calls where a number is symbolic."""

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not _is_exporting() or (
            isinstance(mode, _private.FunctionalMode or ()) and get_proxy_mode() is None
        ):
            return mode.__torch_dispatch__(func, types, args, kwargs)
        with mode:
            return _node(primitive, *args, **kwargs)

    mode = (primitive.mutates and _private.FunctionalMode) or ProxyTorchDispatchMode
    torch.library.register_torch_dispatch(operator, mode, rule, lib=owner)


def unless_exporting(kernel: Callable[..., Any], primitive: Primitive, *arguments: Any, **named: Any) -> Any:
    """For a kernel that would take the public operator apart before the tracer sees it."""
    is_traced = _is_exporting() and get_proxy_mode() is not None
    return (_node if is_traced else kernel)(primitive, *arguments, **named)


def fake(primitive: Primitive, *arguments: Any) -> Any:
    """Refuses early, since the exporter drops or rewrites some such calls before they could become nodes."""
    if _is_exporting():
        _check_expressible(primitive, primitive.split(primitive.completed(arguments))[0])
    return _shapes.fake(primitive, *arguments)


def _refusal(op: str, reason: str) -> ArgumentError:
    return ArgumentError(f"{op}: ONNX cannot express it, since {reason}")


def _check_expressible(primitive: Primitive, inputs: Sequence[MaybeTensor]) -> None:
    form = primitive.form(inputs)
    for param in form["inputs"] + form["outputs"]:
        if param["format"] != "dense":
            raise _refusal(
                primitive.name, f"'{param['name']}' is sparse and a custom node's tensors are dense"
            )
    if primitive.mutates and _private.FunctionalMode is None:
        raise _refusal(primitive.name, "it writes an input, and this PyTorch hides such calls from dlop")
    if not primitive.mutates and all(param["saved"] for param in form["outputs"]):
        raise _refusal(primitive.name, "it has no output, and a node without one is dropped")


def _varying(op: str, name: str) -> ArgumentError:
    return _refusal(
        op,
        f"'{name}' comes from a dynamic size, but is fixed here; make that size static, or pass an int or a "
        "float to the op as it is, with no conversion",
    )


def check_fixed(op: str, name: str, value: torch.SymInt | torch.SymFloat | torch.SymBool) -> None:
    """For an attribute that PyTorch passes on as a number, with a guard that the exporter then drops."""
    if _is_exporting():
        from torch.fx.experimental.symbolic_shapes import free_symbols

        if free_symbols(value):
            raise _varying(op, name)


def _check_not_pinned(op: str, attributes: dict[str, Any]) -> None:
    """Only a guard shows where a number came from, if `float()` or an earlier export has made it plain."""
    pinned = _private.pinned_numbers()
    floats = [number for number in pinned if isinstance(number, float)]
    items = [
        (name, x)
        for name, value in attributes.items()
        for x in (value if isinstance(value, tuple) else (value,))
    ]
    suspects = [name for name, x in items if type(x) in (int, float) and x in pinned]
    suspects += [name for name, x in items if floats and isinstance(x, float)]
    if suspects:
        raise _varying(op, suspects[0])


def _held_to_its_sizes(tensor: MaybeTensor) -> MaybeTensor:
    """`math.sqrt(x.shape[0])` fixes that size, yet the exporter leaves it dynamic. A reshape checks it."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if tensor is None:
        return None
    shape = list(tensor.shape)
    for dim, size in enumerate(shape):
        if (example := _shapes.example_of(size)) is not None and statically_known_true(size == example):
            shape[dim] = example
    return tensor if str(shape) == str([*tensor.shape]) else torch.ops.aten.view_copy(tensor, shape)


def _attributes(primitive: Primitive, plain: dict[str, Any], key: Sequence[int] | None) -> dict[str, Any]:
    _check_not_pinned(primitive.name, plain)
    attributes = {name: _bridges.as_onnx(value) for name, value in plain.items() if value is not None}
    if key is not None:
        if len(key) != 3 or key[2] != 0:
            raise _refusal(primitive.name, f"'key' must be a seed, an offset and 0; got {list(key)}")
        attributes["key"] = list(key[:2])
    elif primitive.is_random and (mode := get_proxy_mode()):
        # Optimisers merge nodes that look the same.
        attributes["dlop.call"] = len(mode.tracer.graph.nodes)
    return attributes


class _Sizes(_shapes.SymInts):
    """A node's shapes are told before it is made, so a stand-in serves for a size that its data decides."""

    def __init__(self, complaint: str) -> None:
        super().__init__(complaint)
        self._found: dict[str, shapes.Size] = {}  # the true sizes, by the stand-ins' names

    def data_dependent(self, bound: shapes.Size) -> shapes.Size:
        stand_in = torch.empty((), dtype=torch.int64).item()
        self._found[str(stand_in)] = None
        return stand_in

    def measured(self, output: torch.Tensor) -> torch.Tensor:
        """The output, with sizes that the model reads from it when it runs."""
        shape = list(output.shape)
        for dim, size in enumerate(shape):
            if any(name in str(size) for name in self._found):
                if self._found.get(str(size)) is None:
                    part: dict[str, Any] = {"start": dim, "end": dim + 1}
                    found = torch.onnx.ops.symbolic("Shape", [output], part, dtype=torch.int64, shape=[1])
                    self._found[str(size)] = found.item()
                shape[dim] = self._found[str(size)]
        return torch.onnx.ops.symbolic("Identity", [output], dtype=output.dtype, shape=shape)


def _as_input(value: Any, kind: str) -> torch.Tensor:
    if kind == "int[]":
        return torch.stack([_as_input(item, "int") for item in value])
    return (
        as_tensor(value) if kind == "float" else torch.scalar_tensor(value, dtype=torch.int64, device="cpu")
    )


def _operands(
    primitive: Primitive, inputs: Sequence[MaybeTensor], extras: Sequence[Any], key: Sequence[int] | None
) -> tuple[str, list[MaybeTensor], dict[str, Any]]:
    """The node's type, inputs and attributes, as bridges/onnxruntime/schema.h lays them out."""
    declared = primitive.forms[0]["attributes"]
    changing = [at for at in primitive.changing if is_changing(extras[at])]
    given = {each["name"]: None if at in changing else extras[at] for at, each in enumerate(declared)}
    plain = rules.plain_attributes(primitive.handle, given, sum(1 << at for at in changing))
    attributes = _attributes(primitive, plain, key)
    none = [
        each["name"] for at, each in enumerate(declared) if extras[at] is None and each["default"] is not None
    ]

    operands = [
        _as_input(extras[at], each["type"]) if at in changing else None
        for at, each in enumerate(declared)
        if changing and each["type"] in ("int", "int[]", "float")
    ]
    places, follows_list = primitive.places(inputs)[0], False
    for param, value in zip(places.declared, places.gather(inputs), strict=True):
        follows_list |= param["variadic"]
        if value is None and follows_list:
            none.append(param["name"])
        else:
            operands += value if param["variadic"] else [value]
    if none:
        attributes["dlop.none"] = " ".join(none)
    kind = primitive.source.__qualname__.replace(".", "::") + ".changing" * bool(changing)
    return kind, operands, attributes


def _standard_nodes(primitive: Primitive, inputs: Sequence[Any], extras: Sequence[Any]) -> Any:
    for attribute, value in zip(primitive.forms[0]["attributes"], extras, strict=False):
        if is_changing(value):
            raise _varying(primitive.name, attribute["name"])
    with _shapes.described(primitive, inputs, _shapes.shapes_of(inputs), extras, _Sizes) as call:
        types = shapes.infer(*call)
    pairs = zip(inputs, primitive.forms[0]["inputs"], strict=True)
    lengths = [int(x.shape[-1]) if param["rank"] else -1 for x, param in pairs]
    held = [*map(_held_to_its_sizes, inputs)]
    return rules.returned(
        _formula.evaluate(primitive, held, lengths, extras[: primitive.num_attributes], types)
    )


def _node(primitive: Primitive, *arguments: Any, key: Sequence[int] | None = None) -> Any:
    """A node gives the new values of the `mut` inputs after the op's results."""
    originals, extras = primitive.split(_public.with_defaults(primitive, arguments))
    _check_expressible(primitive, originals)
    if primitive.is_random and len(extras) > primitive.num_attributes:
        raise _refusal(primitive.name, "the exported program has lost its key; export the module itself")
    if _formula.is_wanted_for(primitive):
        return _standard_nodes(primitive, originals, extras)
    inputs = [*map(_held_to_its_sizes, originals)] if primitive.num_attributes else originals
    with _shapes.described(primitive, inputs, _shapes.shapes_of(inputs), extras, _Sizes) as call:
        types = shapes.infer(*call)
        *_, input_types, _, sizes = call
    ins, outs = primitive.places(inputs, types)
    for kind, param in zip(input_types + types, ins.params + outs.params, strict=True):
        if kind and dtypes.to_torch(kind[0]).is_complex:
            raise _refusal(primitive.name, f"'{param['name']}' is complex, which ONNX Runtime lacks")

    shown = [at for at, param in enumerate(outs.params) if not param["saved"]]
    written = [at for at, param in enumerate(ins.params) if param["mut"]]
    made = [(types[at], outs.params[at]) for at in shown] + [
        (input_types[at], ins.params[at]) for at in written
    ]
    outputs: list[MaybeTensor] = [None] * len(types)
    if not made:  # its lists are empty
        return rules.returned(outs.shown(outputs))
    node_type, operands, attributes = _operands(primitive, inputs, extras, key)
    # The exporter names every output of a node, so the bridge is told which to leave out.
    if absent := [index for index, (kind, _) in enumerate(made) if kind is None]:
        attributes["dlop.absent"] = absent
    declared = [kind or (param["dtypes"][0], ()) for kind, param in made]
    results = torch.onnx.ops.symbolic_multi_out(
        node_type,
        operands,
        attributes,
        dtypes=[dtypes.to_torch(dtype) for dtype, _ in declared],
        shapes=[[*map(_shapes.number, shape)] for _, shape in declared],
        version=1,
    )
    for at, result in zip(shown, results, strict=False):
        if types[at] is not None:
            outputs[at] = sizes.measured(result) if outs.params[at]["data_dependent"] else result
    for at, result in zip(written, results[len(shown) :], strict=True):
        if (target := originals[at]) is not None:
            target.copy_(result)
    return rules.returned(outs.shown(outputs))
