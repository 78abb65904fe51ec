"""Proves that the masks hide later tokens at every position, as in the trials, or says what to check."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import ELEMENTWISE, RESHAPES, SOFTMAXES
from dlop.onnx._kv_cache.analysis.bounds import Axes, PairBounds, Pairs, elements
from dlop.onnx._kv_cache.analysis.causality import HIDING_GAP, orders_tokens
from dlop.onnx._kv_cache.analysis.hiding import check_stays_hidden
from dlop.onnx._kv_cache.analysis.margins import Ceiling, Margin
from dlop.onnx._kv_cache.analysis.tokens import Feed, Tokens
from dlop.onnx._kv_cache.shapes.sizes import LENGTHS
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials, operand, operands
from dlop.onnx._operators import Array
from dlop.onnx._refusal import UnsupportedModelError


class MaskConditions(NamedTuple):
    ceilings: dict[Ceiling, ir.Node]
    """Each with the node that takes its tensor."""
    products: dict[Feed, float]
    """How large a query's product with those keys may be."""
    hides_padding: bool = False
    """No real token sees padding, and so padding may itself see anything."""


def find_mask_conditions(
    tokens: Tokens, constant: Callable[[ir.Value], Array | None], trials: Trials
) -> MaskConditions:
    """Padding must be hidden from real tokens, or else keep to the order of tokens as they do."""
    proofs = []
    if trials.interface.mask:
        for hides_padding in (True, False):
            with contextlib.suppress(UnsupportedModelError):
                proofs.append(found := _find(tokens, constant, trials, hides_padding))
                if not (found.ceilings or found.products):
                    return found
    return proofs[0] if proofs else _find(tokens, constant, trials, hides_padding=False)


def _find(
    tokens: Tokens, constant: Callable[[ir.Value], Array | None], trials: Trials, hides_padding: bool
) -> MaskConditions:
    bounds = {
        pairs: PairBounds(trials, constant, pairs, is_real=hides_padding and pairs != Pairs.LATER)
        for pairs in Pairs
        if hides_padding or pairs != Pairs.PADDING
    }
    found = MaskConditions({}, {}, hides_padding)
    for attention in tokens.attention:
        product = attention.key.node
        uses = dict(_uses(product, tokens))
        masking = {node for node, is_transposed in uses.items() if _hides_later(node, is_transposed, trials)}
        check_stays_hidden(attention, masking, tokens, bounds[Pairs.LATER], trials)
        ends = [each for node in uses for each in node.outputs[0].consumers() if each.op_type in SOFTMAXES]
        for last in [product] if product.op_type == "Attention" else ends:
            ceilings, largest = Margin(last, product, tokens, bounds, trials).prove()
            for ceiling, user in ceilings.items():
                found.ceilings.setdefault(ceiling, user)
            if largest < found.products.get(attention.key, math.inf):
                found.products[attention.key] = largest
    for node in [node for each in bounds.values() for node in each.reduced_masks]:
        found.ceilings.update(
            dict.fromkeys(_seeing_itself(operand(node, 0), bounds[Pairs.OWN], trials), node)
        )
    return found


def _seeing_itself(mask: ir.Value, own: PairBounds, trials: Trials) -> Iterator[Ceiling]:
    """Models unmask a row that sees nothing. Each real token sees itself in the trials, and always must."""
    if (array := trials.value(mask, 0)) is not None:
        axes = Axes(*trials.sequence_axes(mask))
        seen, proved = elements(array.astype(np.float64), axes, Pairs.OWN), own.of(mask, axes).flat()
        for sign, end in ((-1, proved.low), (1, proved.high)):
            if sign * end > (limit := float((sign * seen).max())):
                yield Ceiling(mask, axes, Pairs.OWN, sign, limit)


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


def _hides_later(node: ir.Node, is_transposed: bool, trials: Trials) -> bool:
    return orders_tokens(node) or any(
        trials.value(value, 0) is None or _is_mask(value, is_transposed, trials)
        for _, value in operands(node)
        if trials[value].kind == Kind.AUXILIARY and len(trials.sequence_axes(value)) == 2
    )


def _is_mask(value: ir.Value, is_transposed: bool, trials: Trials) -> bool:
    """Whether the first trial sets all later tokens apart from the query's own."""
    # An axis may hold the heads too.
    while [trials[value].dims[axis] for axis in trials.sequence_axes(value)] != [LENGTHS] * 2:
        if (node := value.producer()) is None or node.op_type not in RESHAPES | ELEMENTWISE:
            return False
        sources = [each for _, each in operands(node) if trials.sequence_axes(each)]
        if len(sources) != 1:
            return False
        (value,) = sources
    axes = Axes(*sorted(trials.sequence_axes(value), reverse=is_transposed))
    array = np.asarray(trials.value(value, 0)).astype(np.float64)
    later, own = (elements(array, axes, pairs) for pairs in (Pairs.LATER, Pairs.OWN))
    if later.min() == later.max():
        return bool(later.max() < own.min() or later.min() > own.max())
    return bool(later.max() < own.min() - HIDING_GAP)
