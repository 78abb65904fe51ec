"""Checks that attention hides later tokens in the first trial. masks.py extends that to every length.

Where the values needed are not at hand, as in a model loaded without its weights, a mask passes if its
nodes could order the tokens.
"""

import math

import numpy as np
import onnx_ir as ir

from dlop.onnx._kv_cache.refusal import refusal
from dlop.onnx._kv_cache.shapes.sizes import LENGTHS, Dim
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials, operand, operands
from dlop.onnx._operators import Array
from dlop.onnx._refusal import UnsupportedModelError, describe

_LATER = np.triu(np.ones((LENGTHS[0], LENGTHS[0]), bool), 1)
_NEGLIGIBLE_WEIGHT = 1e-6
HIDING_GAP = -math.log(_NEGLIGIBLE_WEIGHT)
"""A score that lies this far below another is hidden."""
_SPREADING = {"Add", "And", "Cast", "CastLike", "ConstantOfShape", "Expand", "Identity", "Mul", "Not"}
_SPREADING |= {"Reshape", "Sub", "Unsqueeze", "Where"}


def _not_causal(node: ir.Node) -> UnsupportedModelError:
    return refusal(f"the model is not causal, like an encoder: {describe(node)} lets tokens see later ones")


def may_order_tokens(mask: ir.Value, trials: Trials) -> bool:
    """False for a mask that only spreads rows and columns over the square, as one for padding does."""
    stack, seen = [mask], set()
    while stack:
        value = stack.pop()
        if value not in seen and len(trials.sequence_axes(value)) > 1 and (node := value.producer()):
            seen.add(value)
            if node.op_type not in _SPREADING or _is_regrouped(node, trials):
                return True
            stack += [each for _, each in operands(node)]
    return False


def _is_regrouped(node: ir.Node, trials: Trials) -> bool:
    return node.op_type == "Reshape" and len(trials.sequence_axes(operand(node, 0))) < 2


def _token_indices(shape: tuple[int, ...], axis: int, step: Dim) -> Array:
    """Which token each element belongs to in the first trial, or -1 for one added to the tokens."""
    index = np.arange(shape[axis]) // step[0]
    index = np.where(index < LENGTHS[0], index, -1) if shape[axis] % LENGTHS[0] else index % LENGTHS[0]
    return index.reshape([-1 if each == axis else 1 for each in range(len(shape))])


def check_weights(
    weights: ir.Value,
    zero: ir.Value | None,
    product: ir.Node,
    spans: tuple[tuple[int, Dim], ...],
    trials: Trials,
) -> None:
    """Runs the nodes from the scores' product on equal scores. Later tokens must weigh `zero`, or 0."""
    known: dict[ir.Value, Array | None] = {}
    has_mask = False

    def evaluate(value: ir.Value) -> None:
        nonlocal has_mask
        node, facts = value.producer(), trials[value]
        is_square = len(trials.sequence_axes(value)) > 1
        if facts.kind != Kind.ACTIVATION:
            known[value] = trials.value(value, 0)
            has_mask |= is_square and (known[value] is not None or may_order_tokens(value, trials))
        elif node is None or node is product or not is_square:
            known[value] = np.ones(facts.shape(0), facts.dtype.numpy())
        else:
            has_mask |= orders_tokens(node)
            for _, each in operands(node):
                if each not in known:
                    evaluate(each)
            _check_scales(node, trials)
            arrays = trials.run(node, known)
            known[value] = None if arrays is None else arrays[node.outputs.index(value)]

    evaluate(weights)
    last = weights.producer()
    assert last is not None
    if not has_mask:
        raise _not_causal(last)
    # Dynamic quantisation finds the zero point 0 for weights, since none is negative.
    offset = trials.value(zero, 0) if zero and trials[zero].kind == Kind.CONSTANT else 0
    if (array := known[weights]) is not None and offset is not None:
        queries, keys = (_token_indices(array.shape, *span) for span in spans)
        if ((np.abs(array.astype(np.float64) - offset) > _NEGLIGIBLE_WEIGHT) & (keys > queries)).any():
            raise _not_causal(last)


def _check_scales(node: ir.Node, trials: Trials) -> None:
    if not node.op_type.startswith(("QLinear", "QuantizeLinear")):
        return
    arrays = (trials.value(value, 0) for place, value in operands(node) if place)
    if any(array is not None and np.isinf(array).any() for array in arrays):
        raise refusal(
            f"{describe(node)} has an infinite scale, so the model is wrong even without a cache. Quantising "
            "does that to a mask that holds infinities: quantise only MatMul, or export with eager attention"
        )


def orders_tokens(node: ir.Node) -> bool:
    """Whether a node that takes scores, or makes them, hides later tokens with no mask."""
    is_causal = node.attributes.get_int("is_causal") or node.attributes.get_int("right_window_size") == 0
    return node.op_type == "Trilu" or bool(is_causal)


def check_attention_operator(node: ir.Node, trials: Trials) -> None:
    if orders_tokens(node):
        return
    mask = node.inputs[3] if len(node.inputs) > 3 else None
    if mask is None or len(trials.sequence_axes(mask)) < 2:
        raise _not_causal(node)
    if (values := trials.value(mask, 0)) is not None:
        if values.dtype != bool:
            bias = values.astype(np.float64)
            values = bias > bias.max(axis=-1, keepdims=True) - HIDING_GAP
        if (values & _LATER).any():
            raise _not_causal(node)
    elif not may_order_tokens(mask, trials):
        raise _not_causal(node)
