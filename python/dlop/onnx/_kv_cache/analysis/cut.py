"""Chooses, on the way from a projection to attention, the tensor to cache."""

from typing import NamedTuple

import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import RESHAPES, axis_map
from dlop.onnx._kv_cache.analysis.tokens import Attention, Feed, Span, span_at
from dlop.onnx._kv_cache.refusal import refusal
from dlop.onnx._kv_cache.shapes.sizes import Dim, fixed, is_fixed, product, quotient
from dlop.onnx._kv_cache.shapes.trials import Trials, operand, operands
from dlop.onnx._refusal import describe

_MOVES = RESHAPES | {"Expand", "Tile", "Transpose"}
_SCALES = frozenset({"Div", "Mul", "QLinearMul"})
_CONVERSIONS = frozenset(
    {"Cast", "CastLike", "DequantizeLinear", "DynamicQuantizeLinear", "Identity", "QuantizeLinear"}
)

CACHE_ORDER = "BHSD"
"""Batch, heads, sequence and head size."""


class Step(NamedTuple):
    node: ir.Node
    place: int
    """Of the input through which the keys or values enter."""


class Cut(NamedTuple):
    feed: Feed
    tensor: ir.Value
    heads: int
    order: str
    """In which the tensor's elements lie, as a permutation of CACHE_ORDER."""
    before: list[Step]
    """What turns `tensor` into the type that is cached."""
    after: list[Step]
    """What turns the cache into the input of `feed`."""

    @property
    def cached(self) -> ir.Value:
        """A tensor of the original graph that has the cache's type."""
        return self.before[-1].node.outputs[0] if self.before else self.tensor


def choose_cuts(attention: Attention, trials: Trials) -> tuple[Cut, Cut]:
    keys, values = (_candidates(feed, trials) for feed in attention)
    # Runtimes expect as many heads of keys as of values, even if only one of the two was repeated early.
    fewest = max(min(cut.heads for cut in cuts) for cuts in (keys, values))

    def cost(cut: Cut) -> tuple[object, ...]:
        scalings_left = sum(step.node.op_type in _SCALES for step in cut.after)
        bits = trials[cut.cached].dtype.bitwidth
        return cut.heads != fewest, cut.heads, bits, -scalings_left, cut.order != CACHE_ORDER, len(cut.after)

    return min(keys, key=cost), min(values, key=cost)


def _step_above(value: ir.Value, trials: Trials) -> Step | None:
    """The node that made the value, if it only moves elements or converts each by the same rule."""
    node = value.producer()
    if node is None or node.op_type not in _MOVES | _SCALES | _CONVERSIONS:
        return None
    kind = trials[value].kind
    places = [place for place, each in operands(node) if trials[each].kind == kind and trials[each].reads]
    others = [each for place, each in operands(node) if place not in places]
    is_uniform = all(product(*trials[each].dims) == fixed(1) for each in others)
    return Step(node, places[0]) if len(places) == 1 and (is_uniform or node.op_type in _MOVES) else None


def _span_above(step: Step, span: Span, length: Dim, trials: Trials) -> Span | None:
    before, after = (trials[value].dims for value in (operand(*step), step.node.outputs[0]))
    if step.node.op_type in RESHAPES:
        return span_at(span.stride(after), length, before)
    axes = axis_map(*step, trials) or {}
    return next((Span(axis, span.step) for axis in axes if axes[axis] == span.axis), None)


def _candidates(feed: Feed, trials: Trials) -> list[Cut]:
    cuts: list[Cut] = []
    steps: list[Step] = []
    value = operand(feed.node, feed.place)
    span: Span | None = feed.span
    while span:
        if arrangement := _arrangement(trials[value].dims, span, feed, trials):
            cuts.append(Cut(feed, value, *arrangement, *_hoist_quantization(value, steps, trials)))
        if (step := _step_above(value, trials)) is None:
            break
        if step.node.op_type == "DynamicQuantizeLinear":
            cuts.clear()  # Its scale changes from call to call, so what it yields cannot be kept.
        steps = [step, *steps]
        value, span = operand(*step), _span_above(step, span, feed.length, trials)
    if not cuts:
        raise refusal(
            f"an input of {describe(feed.node)} cannot be laid out as [batch, heads, sequence, size]"
        )
    return cuts


def _hoist_quantization(value: ir.Value, steps: list[Step], trials: Trials) -> tuple[list[Step], list[Step]]:
    """Conversion commutes with moves, so heads that are quantised after repeating can be cached before."""
    operators = [step.node.op_type for step in steps]
    if not trials[value].dtype.is_floating_point() or "QuantizeLinear" not in operators:
        return [], steps
    before = [
        step for step in steps[: operators.index("QuantizeLinear") + 1] if step.node.op_type not in _MOVES
    ]
    return before, [step for step in steps if step not in before]


def _arrangement(dims: tuple[Dim, ...], span: Span, feed: Feed, trials: Trials) -> tuple[int, str] | None:
    heads = quotient(product(*dims), product(trials.batches, feed.length, fixed(feed.head_size)))
    if heads is None or not is_fixed(heads):
        return None
    sizes = {"B": trials.batches, "H": heads, "D": fixed(feed.head_size)}
    for order in (CACHE_ORDER, "BHDS", "BSHD", "SBHD"):
        if span.stride(dims) == product(*(sizes[letter] for letter in order.partition("S")[2])):
            return heads[0], order
    return None
