"""Proves that nothing in a token's result changes when more tokens follow, or says what to check as it runs.

Trials cannot show this, since a model may change its ways at any length, as LongRoPE does at 4,096. So each
tensor that is made from sizes, the mask or the positions gets its slope, from the rules of its operator.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import RESHAPES, SOFTMAXES
from dlop.onnx._kv_cache.analysis.masks import MaskConditions, find_mask_conditions
from dlop.onnx._kv_cache.analysis.motion import Motion, data_inputs
from dlop.onnx._kv_cache.analysis.other_sizes import OtherSizes
from dlop.onnx._kv_cache.analysis.slopes import ENDLESS, STEADY
from dlop.onnx._kv_cache.analysis.tokens import PICKS, Tokens
from dlop.onnx._kv_cache.analysis.windows import find_window
from dlop.onnx._kv_cache.refusal import mixing, refusal
from dlop.onnx._kv_cache.shapes.inference import parameters
from dlop.onnx._kv_cache.shapes.sizes import fixed, is_fixed, is_tokens, product
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials, operand, operands
from dlop.onnx._operators import Array
from dlop.onnx._refusal import UnsupportedModelError, describe

# What passes on to a softmax an amount that was added to a whole row of scores.
_KEEPS_A_SHIFT = {"Add", "Cast", "CastLike", "Div", "Identity", "Max", "Mul", "Sub", "Where"}
_KEEPS_A_SHIFT |= {"Transpose", *RESHAPES}


class Limit(NamedTuple):
    tokens: int
    node: ir.Node


@dataclass
class Conditions:
    """Under these the cache is right. Each tensor comes with the node that made it depend on the length."""

    unchanged: dict[ir.Value, ir.Node] = field(default_factory=dict)
    """Tensors that must be as they are for a few tokens."""
    linear: dict[ir.Value, ir.Node] = field(default_factory=dict)
    """Sizes that must keep to the rule that they follow in the trials."""
    limit: Limit | None = None
    whole: list[ir.Node] = field(default_factory=list)
    """Slices that must not reach an edge, and whose limit depends on the batch or the encoder's length."""
    even: dict[tuple[ir.Value, int], ir.Node] = field(default_factory=dict)
    """Tables that were not loaded, and must rise evenly along an axis, as ALiBi's does."""
    shifting: set[ir.Value] = field(default_factory=set)
    """Tensors whose elements for earlier tokens move with the length, as a bias on whole rows may."""
    masks: MaskConditions = field(default_factory=lambda: MaskConditions({}, {}))
    """Under these the masks hide later tokens."""
    of_largest_position: set[ir.Value] = field(default_factory=set)
    """Those of `unchanged` that only the largest position decides. The step that brings it checks them."""


def find_conditions(graph: ir.Graph, tokens: Tokens, trials: Trials) -> Conditions:
    def prove(limit: Limit | None) -> _Proof:
        proof = _Proof(tokens, trials, limit)
        for node in graph:
            proof.visit(node)
        return proof

    proof = prove(None)
    # No step passes the limit, so what bends only there needs no check, as min(length, rows) for a table.
    if (found := proof.conditions).limit and (found.linear or found.unchanged):
        proof = prove(found.limit)
    proof.conditions.shifting = set(proof.slopes)
    proof.conditions.masks = find_mask_conditions(tokens, proof.constant, trials)
    proof.conditions.of_largest_position = set(
        filter(proof.follows_largest_position, proof.conditions.unchanged)
    )
    return proof.conditions


class _Proof:
    def __init__(self, tokens: Tokens, trials: Trials, limit: Limit | None) -> None:
        self.conditions = Conditions(limit=limit)
        self._longest = limit.tokens if limit else ENDLESS
        self._tokens, self._trials = tokens, trials
        self._others = OtherSizes(trials)
        self.slopes: dict[ir.Value, Array] = {}
        self._causes: dict[ir.Value, ir.Node] = {}
        # A slope may rest on tensors that are taken to be unchanged. They matter once it meets the tokens.
        self._premises: dict[ir.Value, dict[ir.Value, ir.Node]] = {}
        self._agreeing: dict[ir.Value, bool] = {}
        self._attention_ahead = {attention.value.node for attention in tokens.attention}

    def visit(self, node: ir.Node) -> None:
        kind = self._trials[node.outputs[0]].kind
        self._attention_ahead.discard(node)
        if kind == Kind.CONSTANT:
            return
        sizes = parameters(node)
        if kind == Kind.ACTIVATION and self._picks_last(node):
            sizes = [value for place, value in operands(node) if place]
        for value in sizes:
            self._require_linear(value)
        if node.op_type == "Slice" and not node.domain and self._trials.knows(node, 1, 2, 3, 4):
            self._limit(node)
        if kind == Kind.AUXILIARY:
            self._others.visit(node)
            self._propagate(node)
        elif not self._picks_last(node):
            for place, value in self._data(node):
                self._require_steady(node, place, value)

    def constant(self, value: ir.Value) -> Array | None:
        """The values of a tensor that no input changes."""
        facts = self._trials[value]
        varies = facts.reads or value in self.slopes or self._others.change(value)
        return None if varies or not all(map(is_fixed, facts.dims)) else self._trials.value(value, 0)

    def follows_largest_position(self, value: ir.Value) -> bool:
        node, facts = value.producer(), self._trials[value]
        if not facts.reads:
            return value not in self.slopes and not self._premises.get(value)
        if node and node.op_type == "ReduceMax" and operand(node, 0) is self._trials.interface.positions:
            return product(*facts.dims) == fixed(1)
        return node is not None and all(self.follows_largest_position(each) for _, each in operands(node))

    def _slope(self, value: ir.Value) -> Array:
        return np.broadcast_to(self.slopes.get(value, STEADY), self._trials[value].shape(0))

    def _is_bent(self, value: ir.Value) -> bool:
        return value in self.slopes and bool(np.isnan(self.slopes[value]).any())

    def _agrees(self, value: ir.Value) -> bool:
        if value not in self._agreeing:
            self._agreeing[value] = self._trials.agree(value)
        return self._agreeing[value]

    def _picks_last(self, node: ir.Node) -> bool:
        if node.op_type not in PICKS:
            return False
        layout, source = map(self._tokens.layouts.get, (node.outputs[0], operand(node, 0)))
        return bool(layout and layout.last_only and source and source.queries)

    def _data(self, node: ir.Node) -> list[tuple[int, ir.Value]]:
        return [each for each in data_inputs(node) if self._trials[each[1]].kind == Kind.AUXILIARY]

    def _require_linear(self, value: ir.Value) -> None:
        if not self._is_bent(value) and not self._premises.get(value):
            return
        entries = self._trials.entries(value)
        if entries is not None and all(map(self._trials.fit, entries)):
            premises = self._premises.pop(value, {})
            self.conditions.linear[value] = self._causes.get(value) or next(iter(premises.values()))
            slopes = list(map(self._trials.slope, entries))
            self.slopes[value] = np.reshape(slopes, self._trials[value].shape(0))

    def _limit(self, node: ir.Node) -> None:
        trials, limit = self._trials, self.conditions.limit
        shifts, longest = find_window(node, self._slope, trials)
        if trials[node.outputs[0]].kind == Kind.ACTIVATION:
            if any(shifts.values()) and not self._picks_last(node):
                raise mixing(node, "takes a part that moves when more tokens follow")
            # A model may return only its last few tokens' logits, and will do the same with the new tokens.
            has_fixed_bounds = all(trials[each].kind == Kind.CONSTANT for each in parameters(node))
            if has_fixed_bounds and not self._attention_ahead:
                return
        elif longest < ENDLESS and any(map(self._others.change, parameters(node))):
            self.conditions.whole.append(node)
            return
        if longest < (limit.tokens if limit else ENDLESS):
            self.conditions.limit = Limit(longest, node)

    def _assume_unchanged(self, value: ir.Value) -> None:
        """A tensor that cannot be proved steady may still be so up to some length, if the trials agree."""
        dims = [self._trials[value].dims[axis] for axis in self._trials.sequence_axes(value)]
        if self._is_bent(value) and all(map(is_tokens, dims)) and self._agrees(value):
            del self.slopes[value]
            self._premises[value] = {value: self._causes[value]}

    def _propagate(self, node: ir.Node) -> None:
        inputs = [value for _, value in self._data(node)]
        # A check costs least where the tensor is not yet spread over the tokens.
        if self._trials.sequence_axes(node.outputs[0]):
            for value in inputs:
                self._assume_unchanged(value)
        cause = next((self._causes[value] for value in inputs if self._is_bent(value)), node)
        premises = {key: each for value in inputs for key, each in self._premises.get(value, {}).items()}
        self._premises.update(dict.fromkeys(node.outputs, premises))
        if not any(each in self.slopes or self._trials.sequence_axes(each) for _, each in operands(node)):
            return
        slopes = Motion(
            node, self._slope, self._others, self._trials, self._longest, self.conditions.even
        ).slopes()
        for output, slope in zip(node.outputs, slopes, strict=True):
            if slope.any():
                self.slopes[output], self._causes[output] = slope, cause

    def _require_steady(self, node: ir.Node, place: int, value: ir.Value) -> None:
        self._assume_unchanged(value)
        self.conditions.unchanged |= self._premises.get(value, {})
        if not self.slopes.get(value, STEADY).any():
            # The trials differ in their other sizes too.
            if not self._others.change(value) and not self._agrees(value):
                raise self._unsteady(node, value)
        elif self._is_bent(value) or not self._shifts_rows(node, place):
            raise self._unsteady(node, value)

    def _shifts_rows(self, node: ir.Node, place: int) -> bool:
        """Whether the input is a bias that only a softmax sees, which ignores what a whole row gains."""
        if node.op_type == "Attention" and not node.domain:
            return place == 3 and not node.attributes.get_float("softcap")
        if node.op_type not in ("Add", "Sub"):
            return False
        stack, seen = [node], set()
        while stack:
            node = stack.pop()
            layout = self._tokens.layouts.get(node.outputs[0])
            if node in seen or layout is None or node.op_type in (*SOFTMAXES, "ReduceMax"):
                continue
            if node.op_type not in _KEEPS_A_SHIFT or layout.normalized or not layout.scores:
                return False
            factors = [value for _, value in operands(node) if self._trials.sequence_axes(value)]
            if node.op_type in ("Div", "Mul") and len(factors) > 1:
                return False
            seen.add(node)
            stack += node.outputs[0].consumers()
        return True

    def _unsteady(self, node: ir.Node, value: ir.Value) -> UnsupportedModelError:
        origin = f" from {describe(self._causes[value])}" if self._is_bent(value) else ""
        return refusal(
            f"the model is not causal: {describe(node)} takes {value.name!r}{origin}, "
            "whose values for a token change when more tokens follow"
        )
