"""Proves that a later token's score lies far below a token's score for itself, or says what to check.

A finite mask only lowers a score. A bias, a factor, another mask or the product itself may close that gap, so
the nodes from the product to the softmax are evaluated on intervals. Where that proves nothing, their inputs
are given limits, as wide as the mask allows, which each step then checks. Where `bounds` has
the pairs with padding, a padded key's score must lie as far below.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import RESHAPES
from dlop.onnx._kv_cache.analysis.bounds import Axes, PairBounds, Pairs, elements
from dlop.onnx._kv_cache.analysis.causality import HIDING_GAP, may_order_tokens, orders_tokens
from dlop.onnx._kv_cache.analysis.intervals import RULES, Bounds, hull, point
from dlop.onnx._kv_cache.analysis.tokens import Tokens
from dlop.onnx._kv_cache.refusal import refusal
from dlop.onnx._kv_cache.shapes.sizes import LENGTHS
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials, operand, operands
from dlop.onnx._operators import Array
from dlop.onnx._refusal import describe

_MOVES = {*RESHAPES, "Concat", "Dropout", "Expand", "Identity", "Slice", "Tile", "Transpose"}
_MONOTONE = {"Cast", "CastLike", "Clip", "DequantizeLinear", "Div", "Max", "Min", "QLinearAdd", "QLinearMul"}
_MONOTONE |= {"QLinearWhere", "QuantizeLinear", "Relu", "Sigmoid", "Sum", "Tanh"}
_SLACKS = [2.0**power for power in range(24, 2, -1)]
# Stands for an unknown finite number, which a mask of minus infinity still outweighs.
_VAST = 1e100
_DEEP = -1e9
_PADDED = 1


class Ceiling(NamedTuple):
    """For those pairs of tokens, `sign` times the tensor's elements must not exceed `limit`."""

    value: ir.Value
    axes: Axes
    pairs: Pairs
    sign: int
    limit: float


class Margin:
    """Of one softmax, or one Attention node."""

    def __init__(
        self, last: ir.Node, product: ir.Node, tokens: Tokens, bounds: dict[Pairs, PairBounds], trials: Trials
    ) -> None:
        self._last, self._product, self._layouts = last, product, tokens.layouts
        self._bounds, self._trials = bounds, trials
        self._inputs: dict[tuple[ir.Value, Axes], ir.Node] = {}
        self._limits: dict[tuple[ir.Value, Pairs, int], float] = {}
        self._largest_product = math.inf
        self._known: dict[tuple[ir.Value, Pairs], Bounds] = {}
        self._padded = functools.cache(self._with_padding)

    def prove(self) -> tuple[dict[Ceiling, ir.Node], float]:
        """What each step must check: ceilings, each with the node that it is for, and the largest product."""
        if self._holds([], math.inf):
            return {}, math.inf
        attempts = [(slack, math.inf) for slack in _SLACKS]
        if self._trials[operand(self._product, 0)].dtype.is_floating_point():
            attempts += [(slack, slack) for slack in _SLACKS]
        for (slack, largest), mask in itertools.product(attempts, self._unloaded_masks()):
            if self._holds(ceilings := list(self._ceilings(slack, mask)), largest):
                for ceiling in list(ceilings):
                    if self._holds(fewer := [each for each in ceilings if each is not ceiling], largest):
                        ceilings = fewer
                return {each: self._inputs[each.value, each.axes] for each in ceilings}, largest
        raise refusal(
            f"the mask before {describe(self._last)} lowers the scores of later tokens too little to hide "
            "them whatever else the scores hold; mask with the lowest number of their type"
        )

    def _unloaded_masks(self) -> list[ir.Value | None]:
        """None, and then each input that may be the mask although its values are not at hand."""
        unloaded = [value for value, _ in reversed(self._inputs) if self._trials.value(value, 0) is None]
        masks = [value for value in unloaded if may_order_tokens(value, self._trials)]
        return [None, *sorted(masks, key=lambda value: self._trials[value].dtype != ir.DataType.BOOL)]

    def _ceilings(self, slack: float, mask: ir.Value | None) -> Iterator[Ceiling]:
        """Each input stays near what the first trial has, or else near what its use suggests."""
        for ((value, axes), user), pairs in itertools.product(self._inputs.items(), self._bounds):
            if (seen := self._seen(value, axes, pairs)) is None:
                seen = np.array(self._guess(value, user, pairs, value is mask))
            for sign in (-1, 1) if seen.size else ():
                limit = float((sign * seen).max())
                if user.op_type in ("Div", "Mul") and seen.min() > 0:
                    limit *= slack ** (sign / 4)  # A factor must stay away from 0.
                elif self._trials[value].dtype.is_floating_point():
                    limit += slack
                yield Ceiling(value, axes, pairs, sign, limit)

    def _seen(self, value: ir.Value, axes: Axes, pairs: Pairs) -> Array | None:
        is_padded = pairs == Pairs.PADDING and self._trials.interface.mask in self._trials[value].reads
        if (array := self._padded(value) if is_padded else self._trials.value(value, 0)) is None:
            return None
        if not is_padded:
            return elements(array.astype(np.float64), axes, pairs)
        parts = {axes.query: slice(_PADDED + 1, None), axes.key: slice(_PADDED, _PADDED + 1)}
        return array[tuple(parts.get(axis, slice(None)) for axis in range(array.ndim))].astype(np.float64)

    def _with_padding(self, value: ir.Value) -> Array | None:
        """What the first trial would have, if its token number `_PADDED` were padding."""
        trials, node = self._trials, value.producer()
        if trials.interface.mask not in trials[value].reads:
            return trials.value(value, 0)
        if node is None:
            return np.asarray(np.indices(trials[value].shape(0))[1] != _PADDED, trials[value].dtype.numpy())
        arrays = trials.run(node, {each: self._padded(each) for _, each in operands(node)})
        return arrays[node.outputs.index(value)] if arrays else None

    def _guess(self, value: ir.Value, user: ir.Node, pairs: Pairs, is_mask: bool) -> list[float]:
        """A wrong guess makes a step fail, and never gives a wrong result."""
        dtype, reads_padding = (
            self._trials[value].dtype,
            self._trials.interface.mask in self._trials[value].reads,
        )
        hides = is_mask and (pairs == Pairs.LATER or (pairs == Pairs.PADDING and reads_padding))
        if dtype == ir.DataType.BOOL:
            shows = user.op_type != "Where" or operand(user, 1) in self._layouts
            return [not shows] if hides else [shows] * (pairs == Pairs.OWN)
        is_fill = user.op_type in ("Max", "Where")
        return [max(float(dtype.min), _DEEP) if hides or is_fill else 0]

    def _holds(self, ceilings: list[Ceiling], largest_product: float) -> bool:
        self._limits = {(each.value, each.pairs, each.sign): each.limit for each in ceilings}
        self._largest_product, self._known = largest_product, {}
        if self._last is self._product:
            scores = {pairs: self._of_operator(pairs) for pairs in self._bounds}
        else:
            scores = {pairs: self._input(self._last, 0, pairs) for pairs in self._bounds}
        own = scores.pop(Pairs.OWN)
        hidden = hull(*scores.values())
        if self._last.op_type == "QLinearSoftmax":
            scale = self._input(self._last, 1, Pairs.OWN)
            hidden, own = hidden.times(scale), own.times(scale)
        return own.low - hidden.high > HIDING_GAP

    def _of_operator(self, pairs: Pairs) -> Bounds:
        node = self._product
        scores = self._of_product().times(point(node.attributes.get_float("scale", 1.0)))
        lowest = point(float(self._trials[node.outputs[0]].dtype.min))
        if pairs == Pairs.LATER and orders_tokens(node):
            return lowest
        if not any(node.inputs[3:4]):
            return scores
        mask = self._input(node, 3, pairs)
        is_boolean = self._trials[operand(node, 3)].dtype == ir.DataType.BOOL
        return RULES["Where", 3](mask, scores, lowest) if is_boolean else scores.plus(mask)

    def _of_product(self) -> Bounds:
        largest = min(self._largest_product, self._of_scores(self._product.outputs[0]).high)
        return Bounds(-largest, largest)

    def _of_scores(self, value: ir.Value) -> Bounds:
        """Beyond this, rounding alone moves a score by more than 1, and so decides what the softmax picks."""
        largest = 2.0 ** (14 if self._trials[value].dtype == ir.DataType.FLOAT16 else 24)
        return Bounds(-largest, largest)

    def _input(self, node: ir.Node, place: int, pairs: Pairs) -> Bounds:
        return self._of(operand(node, place), node, pairs)

    def _of(self, value: ir.Value, user: ir.Node, pairs: Pairs) -> Bounds:
        if (value, pairs) not in self._known:
            node, facts = value.producer(), self._trials[value]
            lengths = {facts.dims[axis] for axis in self._trials.sequence_axes(value)}
            if node is self._product:
                found = self._of_product()
            elif facts.kind == Kind.ACTIVATION:
                found = self._of_activation(value, pairs)
            elif node and lengths - {LENGTHS} and node.op_type in _MOVES - {"Concat", "Slice", "Transpose"}:
                found = self._of(operand(node, 0), user, pairs)  # An axis may hold the heads too.
            elif node and lengths - {LENGTHS} and len(self._trials.sequence_axes(value)) > 1:
                found = self._of_output(node, user, pairs) or Bounds(-_VAST, _VAST)
            else:
                found = self._of_auxiliary(value, user, pairs)
            self._known[value, pairs] = found
        return self._known[value, pairs]

    def _of_auxiliary(self, value: ir.Value, user: ir.Node, pairs: Pairs) -> Bounds:
        layout = self._layouts[user.outputs[0]]
        is_transposed = bool(layout.keys and layout.queries and layout.keys.axis < layout.queries.axis)
        axes = Axes(*sorted(self._trials.sequence_axes(value), reverse=is_transposed))
        from_end = layout.keys.axis - len(self._trials[user.outputs[0]].dims) if layout.keys else -1
        if axes == Axes(len(self._trials[value].dims) + from_end):
            axes = Axes(key=axes.query)
        self._inputs.setdefault((value, axes), user)
        low, high = self._bounds[pairs].of(value, axes).flat()[:2]
        high = min(high, self._limits.get((value, pairs, 1), _VAST))
        return Bounds(min(high, max(low, -self._limits.get((value, pairs, -1), _VAST))), high)

    def _of_activation(self, value: ir.Value, pairs: Pairs) -> Bounds:
        node, layout = value.producer(), self._layouts[value]
        if node is None or not layout.keys:
            # A softmax ignores that each row's maximum was taken from it.
            return point(0) if node and node.op_type == "ReduceMax" else self._of_scores(value)
        sources = [each for _, each in operands(node)]
        if any(map(self._is_unknown_scale, sources)) and node.op_type in ("Div", "Mul"):
            sources = list(itertools.filterfalse(self._is_unknown_scale, sources))
        elif found := self._of_output(node, node, pairs):
            return found
        return hull(self._of_scores(value), *(self._of(each, node, pairs) for each in sources))

    def _is_unknown_scale(self, value: ir.Value) -> bool:
        """Such as that of a dynamically quantised product. No mask before it counts."""
        is_known = self._trials.value(value, 0) is not None
        return not self._trials.sequence_axes(value) and not is_known

    def _of_output(self, node: ir.Node, user: ir.Node, pairs: Pairs) -> Bounds | None:
        """None for an operator that has no rule."""
        values = [value for _, value in operands(node)]
        if node.op_type in _MOVES:
            return self._of(next(filter(self._trials.sequence_axes, values), values[0]), user, pairs)
        inputs = [self._of(value, user, pairs) for value in values]
        if not node.domain and (rule := RULES.get((node.op_type, len(inputs)))):
            return rule(*inputs).flat()
        if node.op_type not in _MONOTONE or (node.op_type == "Div" and inputs[1].low <= 0 <= inputs[1].high):
            return None
        results = []
        for corner in itertools.product(*({each.low, each.high} for each in inputs)):
            arrays = map(self._as_array, values, corner)
            with np.errstate(all="ignore"):
                if (outputs := self._trials.run(node, dict(zip(values, arrays, strict=True)))) is None:
                    return None
            results.append(point(float(outputs[0].item())))
        return functools.reduce(hull, results).flat()

    def _as_array(self, value: ir.Value, number: float) -> Array:
        dtype = self._trials[value].dtype
        if dtype != ir.DataType.BOOL and not (dtype.is_floating_point() and math.isinf(number)):
            number = min(max(number, float(dtype.min)), float(dtype.max))
        return np.array(number).astype(dtype.numpy())
