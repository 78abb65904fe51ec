"""Checks of a model that the native bridge cannot make, since ONNX Runtime never shows it the model.

ONNX Runtime's C API does not list a node's attributes, and infers a local function's types without asking a
custom op. It has no callback that gets the model either, so these checks wrap the session's constructor.
"""

import functools
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dlop._core.errors import ArgumentError
from dlop._core.op import Op

Ops = Mapping[tuple[str, str], Op]  # by a node's domain and type


def _read(source: Any) -> Any:
    """None without the `onnx` package, or for what is no ONNX file, such as ONNX Runtime's own format."""
    if importlib.util.find_spec("onnx") is None:
        return None
    import onnx

    try:
        if isinstance(source, bytes):
            return onnx.load_model_from_string(source)
        return onnx.load_model(os.fspath(source), "protobuf", load_external_data=False)
    except Exception:  # ONNX Runtime says what is wrong with it, if anything is
        return None


def _plugin_nodes(graph: Any, ops: Ops) -> Iterator[tuple[Any, Op]]:
    """Those of a graph or a function, and of the graphs inside it."""
    for node in graph.node:
        if op := ops.get((node.domain, node.op_type)):
            yield node, op
        for attribute in node.attribute:
            for inner in attribute.g, *attribute.graphs:
                yield from _plugin_nodes(inner, ops)


def _check_attributes(node: Any, op: Op) -> None:
    form = op._forms[0]
    known = [attribute["name"] for attribute in form["attributes"]] + ["key"] * (form["draws"] > 0)
    for given in node.attribute:
        if given.name not in known and not given.name.startswith("dlop."):
            raise ArgumentError(
                f"{op.__name__}: it has no attribute '{given.name}'; it takes {', '.join(known) or 'none'}"
            )
        # ONNX Runtime would show the bridge an empty list for one of another type.
        if given.type not in (given.INT, given.INTS, given.FLOAT, given.FLOATS, given.STRING, given.TENSOR):
            raise ArgumentError(
                f"{op.__name__}: ONNX Runtime cannot pass '{given.name}' on as "
                f"{given.AttributeType.Name(given.type)}; give numbers, one string or a tensor"
            )


def _check(source: Any, ops: Ops) -> list[tuple[str, str]]:
    """Raises for a wrong node. Returns the names of each local function and of each op in it."""
    if not ops or (model := _read(source)) is None:
        return []
    for graph in model.graph, *model.functions:
        for node, op in _plugin_nodes(graph, ops):
            _check_attributes(node, op)
    return [(each.name, op.__name__) for each in model.functions for _, op in _plugin_nodes(each, ops)]


@functools.cache
def check_sessions(ops_of: Callable[[Any], Ops]) -> None:
    """Checks each later session's model against `ops_of(options)`. One with no plugin is left alone."""
    import onnxruntime

    construct = onnxruntime.InferenceSession.__init__

    @functools.wraps(construct)
    def checked(self: Any, path_or_bytes: Any, sess_options: Any = None, *others: Any, **named: Any) -> None:
        in_functions = _check(path_or_bytes, ops_of(sess_options))
        try:
            construct(self, path_or_bytes, sess_options, *others, **named)
        except Exception as error:
            if not in_functions or "type inference failed" not in str(error):
                raise
            function, op = in_functions[0]
            raise ArgumentError(
                f"{op}: ONNX Runtime cannot infer the types of a custom node inside the local function "
                f"'{function}'; first pass the model through onnx.inliner.inline_local_functions, or declare "
                "the type of each output of the function's calls"
            ) from error

    onnxruntime.InferenceSession.__init__ = checked
