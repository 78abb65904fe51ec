"""Proves that the masks which hide later tokens in the trials do so at every position, or names them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import ELEMENTWISE, RESHAPES
from dlop.onnx._kv_cache.analysis.bounds import Axes, LaterBounds, later_elements
from dlop.onnx._kv_cache.analysis.causality import HIDING_GAP, orders_tokens
from dlop.onnx._kv_cache.analysis.hiding import check_stays_hidden
from dlop.onnx._kv_cache.analysis.slopes import MASKED
from dlop.onnx._kv_cache.analysis.tokens import Tokens
from dlop.onnx._kv_cache.shapes.sizes import LENGTHS
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials, operands


class Mask(NamedTuple):
    """It hides a key where its element lies beyond `threshold`."""

    value: ir.Value
    query_axis: int
    key_axis: int
    threshold: float
    hides_below: bool
    user: ir.Node


def find_unproved_masks(tokens: Tokens, bounds: LaterBounds, trials: Trials) -> list[Mask]:
    unproved: dict[ir.Value, Mask] = {}
    for attention in tokens.attention:
        uses = list(_uses(attention.key.node, tokens))
        masking = {node for node, _ in uses if orders_tokens(node)}
        for node, is_transposed in uses:
            for _, value in operands(node):
                if trials[value].kind != Kind.AUXILIARY or len(trials.sequence_axes(value)) != 2:
                    continue
                if trials.value(value, 0) is None:
                    masking.add(node)  # Its weights were not loaded.
                elif mask := _as_mask(value, node, is_transposed, trials):
                    masking.add(node)
                    low, high = bounds.of(mask.value, Axes(mask.query_axis, mask.key_axis)).flat()[:2]
                    if not (high < mask.threshold if mask.hides_below else low > mask.threshold):
                        unproved.setdefault(mask.value, mask)
        check_stays_hidden(attention, masking, tokens, bounds, trials)
    return list(unproved.values())


def _uses(product: ir.Node, tokens: Tokens) -> Iterator[tuple[ir.Node, bool]]:
    """The nodes from the scores' product up to the softmax, and whether their keys' axis comes first."""
    if product.op_type == "Attention":
        yield product, False
        return
    stack, seen = [product], set()
    while stack:
        node = stack.pop()
        layout = tokens.layouts.get(node.outputs[0])
        if node not in seen and layout and layout.queries and layout.keys and not layout.normalized:
            seen.add(node)
            stack += node.outputs[0].consumers()
            yield node, layout.keys.axis < layout.queries.axis


def _as_mask(value: ir.Value, user: ir.Node, is_transposed: bool, trials: Trials) -> Mask | None:
    """None unless the first trial sets all later tokens apart from the query's own."""
    # An axis may hold the heads too.
    while [trials[value].dims[axis] for axis in trials.sequence_axes(value)] != [LENGTHS] * 2:
        if (node := value.producer()) is None or node.op_type not in RESHAPES | ELEMENTWISE:
            return None
        sources = [each for _, each in operands(node) if trials.sequence_axes(each)]
        if len(sources) != 1:
            return None
        (value,) = sources
    query, key = sorted(trials.sequence_axes(value), reverse=is_transposed)
    array = np.asarray(trials.value(value, 0)).astype(np.float64)
    later, own = later_elements(array, Axes(query, key)), np.diagonal(array, 0, query, key)
    is_uniform = later.min() == later.max()
    if later.max() < own.min() - (0 if is_uniform else HIDING_GAP):
        hiding = max(later.max(), own.min() + MASKED)
        return Mask(value, query, key, (hiding + own.min()) / 2, True, user)
    if is_uniform and later.min() > own.max():
        hiding = min(later.min(), own.max() - MASKED)
        return Mask(value, query, key, (hiding + own.max()) / 2, False, user)
    return None
