"""Finds cross-attention: attention whose keys and values come from an encoder, and so never change."""

from typing import NamedTuple

import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import FACTORS, SOFTMAXES, labels
from dlop.onnx._kv_cache.analysis.tokens import Attention, Feed, Span, Tokens, operator_feeds
from dlop.onnx._kv_cache.shapes.sizes import product
from dlop.onnx._kv_cache.shapes.trials import Trials, operand, operands
from dlop.onnx._operators import is_plugin


class _Scores(NamedTuple):
    keys: Feed
    normalized: bool = False


def find_cross_attention(graph: ir.Graph, tokens: Tokens, trials: Trials) -> list[Attention]:
    found = []
    scores: dict[ir.Value, _Scores] = {}
    for node in graph:
        if node.outputs[0] not in tokens.layouts:
            continue
        inputs = [scores[value] for _, value in operands(node) if value in scores]
        if node.op_type == "Attention" and not node.domain:
            if trials.is_encoded(operand(node, 1)) and trials.is_encoded(operand(node, 2)):
                found.append(operator_feeds(node, trials))
        elif node.op_type in FACTORS and not is_plugin(node):
            weights = next((each for each in inputs if each.normalized), None)
            feed = _feed(node, weights is not None, trials)
            if feed and weights:
                found.append(Attention(weights.keys, feed))
            elif feed:
                scores[node.outputs[0]] = _Scores(feed)
        elif inputs and tokens.layouts[node.outputs[0]].queries:
            scores[node.outputs[0]] = _Scores(
                inputs[0].keys, inputs[0].normalized or node.op_type in SOFTMAXES
            )
    return found


def _feed(node: ir.Node, is_values: bool, trials: Trials) -> Feed | None:
    """The factor that comes from the encoder. A product sums over its features, or for values its tokens."""
    *terms, output = labels(node, trials)
    places = [
        place for place in FACTORS[node.op_type][: len(terms)] if trials.is_encoded(operand(node, place))
    ]
    if len(terms) != 2 or len(places) != 1:
        return None
    term, other = terms if places[0] == 0 else terms[::-1]
    summed = [axis for axis, label in enumerate(term) if label not in output]
    added = [axis for axis, label in enumerate(term) if label not in other]
    along, features = (summed, added) if is_values else (added, summed)
    if not along or not features:
        return None
    dims = trials[operand(node, places[0])].dims
    return Feed(
        node, places[0], product(*(dims[axis] for axis in features))[0], Span(along[-1]), dims[along[-1]]
    )
