"""Follows the tokens through the graph, to find attention and to see that nothing else mixes them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import FACTORS, RESHAPES, SOFTMAXES, axis_map, labels, sliced_axes
from dlop.onnx._kv_cache.analysis.causality import check_attention_operator, check_weights
from dlop.onnx._kv_cache.refusal import mixing, refusal
from dlop.onnx._kv_cache.shapes.sizes import LENGTHS, Dim, fixed, product, quotient
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials, operand, operands
from dlop.onnx._refusal import describe

PICKS = ("Gather", "GatherND", "Slice")


class Span(NamedTuple):
    """Where the tokens lie: along `axis`, `step` apart, since an axis may also hold the batch or heads."""

    axis: int
    step: Dim = fixed(1)

    def stride(self, dims: tuple[Dim, ...]) -> Dim:
        """How many elements lie between one token and the next."""
        return product(self.step, *dims[self.axis + 1 :])


def span_at(stride: Dim, length: Dim, dims: tuple[Dim, ...]) -> Span | None:
    for axis, dim in enumerate(dims):
        step = quotient(stride, product(*dims[axis + 1 :]))
        if step and quotient(dim, product(step, length)):
            return Span(axis, step)
    return None


@dataclass(frozen=True)
class Layout:
    queries: Span | None = None
    keys: Span | None = None
    scores: "Feed | None" = None
    """With `keys`: where they came in."""
    normalized: bool = False
    last_only: bool = False


class Feed(NamedTuple):
    """The input of a node through which attention takes its keys or its values."""

    node: ir.Node
    place: int
    head_size: int
    span: Span
    length: Dim = LENGTHS
    """How many tokens lie along `span`: the decoder's, or the encoder's."""


class Attention(NamedTuple):
    key: Feed
    value: Feed


def operator_feeds(node: ir.Node, trials: Trials) -> Attention:
    """Of ONNX's Attention."""
    feeds = []
    for place in (1, 2):
        *_, length, width = dims = trials[operand(node, place)].dims
        heads = node.attributes.get_int("kv_num_heads", 1) if len(dims) == 3 else 1
        feeds.append(Feed(node, place, width[0] // heads, Span(len(dims) - 2), length))
    return Attention(*feeds)


class Tokens:
    def __init__(self, graph: ir.Graph, trials: Trials) -> None:
        self._trials = trials
        self.layouts = dict.fromkeys(trials.interface.per_token, Layout(Span(1)))
        self.attention: list[Attention] = []
        for node in graph:
            if trials[node.outputs[0]].kind == Kind.ACTIVATION:
                self._visit(node)
        if not self.attention:
            raise refusal("found no attention: no Attention node, and no Softmax between two matrix products")

    def _visit(self, node: ir.Node) -> None:
        if node.op_type == "Attention" and not node.domain:
            layout = self._attention_operator(node)
        else:
            layout = self._attention_product(node) or self._last_token(node) or self._carry(node)
        axes = sorted(span.axis for span in (layout.queries, layout.keys) if span)
        for place, output in enumerate(node.outputs):
            found = self._trials.sequence_axes(output)
            if place and not found:
                self.layouts[output] = Layout(last_only=layout.last_only)
            elif found == axes:
                self.layouts[output] = layout
            elif place == 0 or output.uses() or output.is_graph_output():
                raise mixing(node, "spreads tokens over another axis of the sequence's length")

    def _moved(self, node: ir.Node, place: int, span: Span) -> Span | None:
        axes = axis_map(node, place, self._trials)
        if axes is None:
            raise mixing(node, "is not an operator known to keep tokens apart")
        if span.axis in axes:
            return Span(axes[span.axis], span.step)
        if node.op_type not in RESHAPES:
            return None
        stride = span.stride(self._trials[operand(node, 0)].dims)
        return span_at(stride, LENGTHS, self._trials[node.outputs[0]].dims)

    def _carry(self, node: ir.Node) -> Layout:
        """The output of a node that must treat each query apart from the others."""
        inputs = {place: self.layouts[value] for place, value in operands(node) if value in self.layouts}
        queries = {self._moved(node, place, each.queries) for place, each in inputs.items() if each.queries}
        keys = {self._moved_keys(node, place, each.keys) for place, each in inputs.items() if each.keys}
        last_only = any(each.last_only for each in inputs.values())
        if None in queries and node.op_type == "CumSum" and self._trials[node.outputs[0]].dtype.is_integer():
            raise refusal(
                f"{describe(node)} counts along the tokens' values, as M2M100 and NLLB do for their "
                "positions, and a cache keeps no earlier tokens to count; export the model with positions "
                "that come from the length, the mask or an input"
            )
        if None in queries | keys:
            raise mixing(node)
        sources = {each.scores for each in inputs.values() if each.scores}
        if len(queries) > 1 or len(keys) > 1 or len(sources) > 1 or (last_only and queries):
            raise mixing(node, "combines different tokens")
        layout = Layout(
            next(iter(queries), None),
            next(iter(keys), None),
            next(iter(sources), None),
            any(each.normalized for each in inputs.values()),
            last_only,
        )
        if layout.queries and layout.keys and layout.scores:
            if node.op_type in SOFTMAXES:
                self._check_weights(node.outputs[0], layout, _optional(node, 4))
                return replace(layout, normalized=True)
            if node.op_type.startswith("Reduce") and not self._trials.sequence_axes(node.outputs[0])[1:]:
                layout = Layout(layout.queries)
        self._check_auxiliary(node, layout)
        return layout

    def _check_weights(self, weights: ir.Value, layout: Layout, zero: ir.Value | None) -> None:
        assert layout.scores and layout.queries and layout.keys
        check_weights(weights, zero, layout.scores.node, (layout.queries, layout.keys), self._trials)

    def _moved_keys(self, node: ir.Node, place: int, span: Span) -> Span | None:
        # Besides the softmax: the subtraction of its maximum, and a sink added before it and cut off after.
        along_keys = node.op_type in (*SOFTMAXES, "Concat", "ReduceMax", "Slice")
        return self._moved(node, place, span) or (span if along_keys else None)

    def _check_auxiliary(self, node: ir.Node, layout: Layout) -> None:
        spans = {span.axis for span in (layout.queries, layout.keys) if span}
        for place, value in operands(node):
            if self._trials[value].kind != Kind.AUXILIARY:
                continue
            axes = axis_map(node, place, self._trials) or {}
            if any(axes.get(axis) not in spans for axis in self._trials.sequence_axes(value)):
                raise mixing(node)

    def _last_token(self, node: ir.Node) -> Layout | None:
        """A decoder may keep only its last token's logits."""
        trials = self._trials
        if node.domain or node.op_type not in PICKS:
            return None
        source, picks = self.layouts.get(operand(node, 0)), operand(node, 1)
        if not source or not source.queries or source.keys or trials.sequence_axes(node.outputs[0]):
            return None
        dims = trials[operand(node, 0)].dims
        gathered = [node.attributes.get_int("axis", node.attributes.get_int("batch_dims", 0)) % len(dims)]
        axes = sliced_axes(node, trials) if node.op_type == "Slice" else gathered
        starts = trials.entries(picks) or []
        axis = source.queries.axis
        if dims[axis] != LENGTHS or len(starts) != len(axes) or axis not in axes:
            return None
        is_last = starts[axes.index(axis)] in (fixed(-1), tuple(length - 1 for length in LENGTHS))
        is_alone = node.op_type != "Slice" or trials[node.outputs[0]].dims[axis] == fixed(1)
        return Layout(last_only=True) if is_last and is_alone else None

    def _attention_product(self, node: ir.Node) -> Layout | None:
        if node.domain or node.op_type not in FACTORS or (node.op_type == "Einsum" and len(node.inputs) != 2):
            return None
        sides = []
        *terms, output = labels(node, self._trials)
        for place, term in zip(FACTORS[node.op_type], terms, strict=True):
            layout = self.layouts.get(operand(node, place))
            if layout is None or layout.queries is None:
                return None
            sides.append(_Factor(place, term, layout, layout.queries))

        weights, values = sorted(sides, key=lambda side: side.layout.keys is None)
        if weights.layout.keys and weights.layout.scores:
            summed = weights.term[weights.layout.keys.axis]
            if values.layout.keys or summed != values.label or summed in output:
                return None
            if not weights.layout.normalized:
                raise mixing(node, "sums over tokens with weights that come from no Softmax")
            final = operand(node, weights.place)
            if (last := final.producer()) and last.op_type not in SOFTMAXES:
                self._check_weights(final, weights.layout, _optional(node, weights.place + 2))
            feed = self._feed(node, values, set(values.term) - set(weights.term))
            self.attention.append(Attention(weights.layout.scores, feed))
            return Layout(self._moved(node, weights.place, weights.span))

        queries, keys = sorted(sides, key=lambda side: output.find(side.label))
        if queries.label == keys.label or queries.label not in output:
            return None
        spans = (self._moved(node, side.place, side.span) for side in (queries, keys))
        return Layout(next(spans), next(spans), self._feed(node, keys, set(keys.term) - set(output)))

    def _feed(self, node: ir.Node, side: "_Factor", features: set[str]) -> Feed:
        dims = self._trials[operand(node, side.place)].dims
        head_size = product(*(dims[side.term.index(label)] for label in features))[0]
        return Feed(node, side.place, head_size, side.span)

    def _attention_operator(self, node: ir.Node) -> Layout:
        if any(node.inputs[4:]) or (len(node.inputs) > 3 and node.inputs[3] in self.layouts):
            raise refusal(f"{describe(node)} has a past, lengths, or a mask that depends on the tokens")
        rank = len(self._trials[operand(node, 0)].dims)
        layout = Layout(Span(rank - 2))
        queries, *others = (self.layouts.get(operand(node, place)) for place in range(3))
        is_cross = others == [None, None] and not self._trials.sequence_axes(operand(node, 1))
        if queries != layout or not (is_cross or others == [layout, layout]):
            raise mixing(node, "is not attention over the tokens or over an encoder's")
        if not is_cross:
            check_attention_operator(node, self._trials)
            self.attention.append(operator_feeds(node, self._trials))
        elif node.attributes.get_int("is_causal") or any(
            node.attributes.get_int(f"{side}_window_size", -1) >= 0 for side in ("left", "right")
        ):
            raise refusal(f"{describe(node)} attends to an encoder with `is_causal` or a window")
        return layout


def _optional(node: ir.Node, place: int) -> ir.Value | None:
    return node.inputs[place] if place < len(node.inputs) else None


class _Factor(NamedTuple):
    place: int
    term: str
    layout: Layout
    span: Span

    @property
    def label(self) -> str:
        return self.term[self.span.axis]
