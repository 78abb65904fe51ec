"""Proves that a later token which a mask has hidden stays hidden, until the weights meet the values.

A node that treats all positions alike is seen to keep it so in the first trial. One that takes a tensor along
the tokens may do otherwise at a position that no trial has.
"""

import functools

import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import ELEMENTWISE
from dlop.onnx._kv_cache.analysis.bounds import Axes, PairBounds
from dlop.onnx._kv_cache.analysis.causality import HIDING_GAP
from dlop.onnx._kv_cache.analysis.tokens import Attention, Tokens
from dlop.onnx._kv_cache.refusal import refusal
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials, operands
from dlop.onnx._refusal import describe


def check_stays_hidden(
    attention: Attention, masking: set[ir.Node], tokens: Tokens, bounds: PairBounds, trials: Trials
) -> None:
    """`masking` has the nodes that hide all later tokens."""
    path = _Path(masking, tokens, bounds, trials)
    if attention.value.node in masking or path.takes_hidden(attention.value.node):
        return
    cause = f"no single mask hides all later tokens from {describe(attention.key.node)}"
    if path.revealing:
        cause = f"{describe(path.revealing)} may bring back later tokens that a mask has hidden"
    raise refusal(f"{cause}, so the model cannot be shown to be causal at every length")


class _Path:
    def __init__(self, masking: set[ir.Node], tokens: Tokens, bounds: PairBounds, trials: Trials) -> None:
        self._masking, self._layouts, self._bounds, self._trials = masking, tokens.layouts, bounds, trials
        self._is_hidden = functools.cache(self._find_hidden)
        self.revealing: ir.Node | None = None

    def takes_hidden(self, node: ir.Node) -> bool:
        return any(self._is_hidden(value) for _, value in operands(node))

    def _find_hidden(self, value: ir.Value) -> bool:
        """Whether it holds scores or weights, with those of later tokens hidden."""
        node, layout = value.producer(), self._layouts.get(value)
        if not (node and layout and layout.queries and layout.keys):
            return False
        if node in self._masking:
            return True
        if not self.takes_hidden(node):
            return False
        if not (keeps := self._keeps_hidden(node, layout.normalized)):
            self.revealing = node
        return keeps

    def _keeps_hidden(self, node: ir.Node, is_weights: bool) -> bool:
        varying = [value for _, value in operands(node) if self._varies(value, is_weights)]
        if not varying or node.domain or node.op_type not in ELEMENTWISE:
            return True
        match node.op_type:
            case "Where":
                return all(self._hides(value, is_weights) for place, value in operands(node) if place)
            case "Div" | "Mul":
                return is_weights or all(self._bounds.of(each, Axes()).flat().low > 0 for each in varying)
            case "Add" | "Min" | "Sub" | "Sum" if not is_weights:
                return True  # margins.py weighs a bias against the mask.
        return all(self._hides(value, is_weights) for value in varying)

    def _varies(self, value: ir.Value, is_weights: bool) -> bool:
        """margins.py sees to what the input's mask does to the scores."""
        trials, facts = self._trials, self._trials[value]
        is_positional = facts.kind == Kind.AUXILIARY and (
            is_weights or trials.interface.mask not in facts.reads
        )
        return is_positional and bool(trials.sequence_axes(value))

    def _hides(self, value: ir.Value, is_weights: bool) -> bool:
        if value in self._layouts:
            return self._is_hidden(value)
        if self._trials.value(value, 0) is None:
            return True  # Its weights were not loaded.
        low, high = self._bounds.of(value, Axes()).flat()[:2]
        return low == high == 0 if is_weights else high < -HIDING_GAP
