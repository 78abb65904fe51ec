"""Gives a decoder a KV cache."""

import logging
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from dlop._core.errors import ArgumentError
from dlop.onnx._files.checker import accept, check
from dlop.onnx._files.storage import EditableModel
from dlop.onnx._kv_cache.analysis.axes import ELEMENTWISE
from dlop.onnx._kv_cache.analysis.cross import find_cross_attention
from dlop.onnx._kv_cache.analysis.cut import choose_cuts
from dlop.onnx._kv_cache.analysis.lengths import Conditions, find_conditions
from dlop.onnx._kv_cache.analysis.tokens import Layout, Tokens
from dlop.onnx._kv_cache.rewriting.caches import Cache, declare_caches
from dlop.onnx._kv_cache.rewriting.rewrite import Rewrite
from dlop.onnx._kv_cache.rewriting.substituted import Substituted
from dlop.onnx._kv_cache.shapes.inference import infer_shapes
from dlop.onnx._kv_cache.shapes.interface import Interface, find_interface
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials, operand
from dlop.onnx._operators import is_plugin
from dlop.onnx._refusal import UnsupportedModelError, describe

_logger = logging.getLogger("dlop.onnx")


class KeyValueCacheInjector:
    """Gives a KV cache to a decoder, with or without cross-attention, that was exported without one.

    The method is the same for every architecture, so `model_type` only labels the log.
    """

    __module__ = "dlop.onnx"

    def __init__(self, model_type: str | None = None) -> None:
        self.model_type = model_type

    def apply(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """Returns a new model, with `past_key_values.N.key|value` inputs and `present.N.key|value` outputs.

        With cross-attention, the names end in `decoder.key|value` and `encoder.key|value`.
        Raises `UnsupportedModelError`, naming the cause and the node, if a cache would change the results.
        """
        if not isinstance(model, onnx.ModelProto):
            raise ArgumentError(
                f"apply: 'model' must be an onnx.ModelProto, as onnx.load returns; got {type(model).__name__}"
            )
        editable = EditableModel(model)
        unloaded = editable.external_tensors()
        try:
            injection = inject(editable.model, self.model_type)
        except UnsupportedModelError as error:
            if not any(tensor.dtype == ir.DataType.INT64 for tensor in unloaded):
                raise
            raise UnsupportedModelError(
                f"{error}. That may be because its sizes and indices are external data that is not loaded: "
                "load the model with its data, or use `dlop kv-cache`"
            ) from None
        for caveat in injection.caveats:
            warnings.warn(caveat, stacklevel=2)
        if unloaded:
            warnings.warn(
                "the model's external data is not loaded, so the result could not be validated; "
                "save it beside that data",
                stacklevel=2,
            )
        return editable.serialize()


@dataclass(frozen=True)
class Injection:
    """What was done to a model, and what is needed to verify it."""

    summary: str
    caveats: list[str]
    interface: Interface
    caches: list[Cache]
    compared: dict[str | None, Layout]
    """The outputs with one entry for each token, or for the last."""
    vocabulary: int
    is_half: bool
    is_static: bool
    is_dynamic: bool
    """Whether activations are quantised with fixed scales, and with scales that each call finds."""


def inject(model: ir.Model, model_type: str | None = None) -> Injection:
    """Edits the model in place."""
    graph = model.graph
    substituted = _prepare(model)
    trials = Trials(model, find_interface(graph))
    infer_shapes(graph, trials)
    tokens = Tokens(graph, trials)
    conditions = find_conditions(graph, tokens, trials)
    own = [choose_cuts(attention, trials) for attention in tokens.attention]
    cross = [choose_cuts(attention, trials) for attention in find_cross_attention(graph, tokens, trials)]
    caches = declare_caches(own, cross, trials)

    nodes = [node for node in graph if node.outputs[0] in tokens.layouts]
    dtypes = {trials[value].dtype for value in tokens.layouts}
    dynamic = [node for node in nodes if node.op_type.startswith("DynamicQuantize")]
    outputs = {value.name: tokens.layouts[value] for value in graph.outputs if value in tokens.layouts}
    vocabulary = _vocabulary(nodes, trials)
    caveats = [*_length_caveats(conditions, trials), *_caveats(dynamic, list(filter(is_plugin, nodes)))]

    Rewrite(graph, trials, tokens, caches).apply(conditions)
    substituted.restore(tokens, trials)
    graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    caveats += substituted.finish()
    check(model, "the result")

    label = f" in the {model_type} model" if model_type else ""
    summary = f"Found {len(caches)} matches{label}: the keys and values of {len(own)} layers"
    if cross:
        summary += f", and the encoder's in {len(cross)}"
    _logger.info("%s", summary)
    return Injection(
        summary,
        caveats,
        trials.interface,
        caches,
        compared={name: layout for name, layout in outputs.items() if not layout.keys},
        vocabulary=vocabulary,
        is_half=bool(dtypes & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}),
        is_static=any(re.match("Q(uantize)?Linear", node.op_type) for node in nodes),
        is_dynamic=bool(dynamic),
    )


def _vocabulary(nodes: list[ir.Node], trials: Trials) -> int:
    """The rows of the first table that is looked up, or the least that any vocabulary has."""
    tables = (trials[operand(node, 0)] for node in nodes if node.op_type.startswith("Gather"))
    return next((table.dims[0][0] for table in tables if table.kind == Kind.CONSTANT), 2)


def _prepare(model: ir.Model) -> Substituted:
    accept(model)
    substituted = Substituted(model)
    if model.functions:
        passes.InlinePass(lambda function: not _treats_tokens_apart(function))(model)
    # An export may name its keys and values, and give them out, yet take none in. The cache takes over.
    for value in [value for node in model.graph for value in node.outputs]:
        if re.fullmatch(r"(present|past_key_values)\.\d+\.((de|en)coder\.)?(key|value)", value.name or ""):
            if value.is_graph_output():
                model.graph.outputs.remove(value)
            value.name = f"kv_cache/new_{value.name}"
    passes.RemoveUnusedNodesPass()(model)
    return substituted


def _treats_tokens_apart(function: ir.Function) -> bool:
    """Such a function may be a plugin op's fallback, and stays a node. Others must be seen into."""
    plain = ELEMENTWISE | {"Constant", "Gemm", "MatMul"}
    return function.domain != "pkg.onnxscript.torch_lib" and all(node.op_type in plain for node in function)


def _length_caveats(conditions: Conditions, trials: Trials) -> Iterator[str]:
    if cause := next(iter(conditions.unchanged.values()), None):
        yield (
            f"{describe(cause)} makes keys and values depend on the total length; the cached model fails at "
            "every length at which that changes them"
        )
    if cause := next(iter(conditions.linear.values()), None):
        yield f"{describe(cause)} gives a size that may change its rule; the cached model fails where it does"
    # The original, too, stops at the end of a table.
    if (limit := conditions.limit) and trials.sequence_axes(operand(limit.node, 0)):
        yield f"the cached model fails past {limit.tokens} tokens, where {describe(limit.node)} begins to cut"


def _caveats(dynamic: list[ir.Node], plugins: list[ir.Node]) -> Iterator[str]:
    if dynamic:
        yield (
            f"{describe(dynamic[0])} quantises dynamically, with one scale for all the tokens of a call, so "
            "the cached model rounds differently from the original and may pick other tokens"
        )
    if names := sorted({f"{node.domain}::{node.op_type}" for node in plugins}):
        yield f"assuming that these plugin ops treat each token apart from the others: {', '.join(names)}"
