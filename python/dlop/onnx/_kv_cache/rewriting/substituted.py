"""The nodes that `dlop substitute` wrote are analysed as what they replaced, and are put back afterwards."""

from collections import Counter

import onnx_ir as ir

from dlop.onnx._bodies import body_of, declare_ranks, drop_unused_bodies
from dlop.onnx._kv_cache.analysis.tokens import Tokens
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials


class _Expansion:
    def __init__(self, node: ir.Node, body: ir.Function) -> None:
        graph, copy = node.graph, body.graph.clone()
        assert graph is not None
        self.node, self._inputs = node, list(node.inputs)
        nodes, self._outputs = list(copy), list(copy.outputs)
        copy.outputs.clear()
        for formal, given in zip(copy.inputs, self._inputs, strict=True):
            for use in formal.uses():
                use.node.replace_input_with(use.idx, given)
        copy.remove(nodes)
        for number, each in enumerate(nodes):
            each.name = f"{node.name or node.outputs[0].name}/{number}"
            for value in each.outputs:
                value.name = f"{node.outputs[0].name}/{value.name}"
        ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, self._outputs)
        self._wiring = {each: list(each.inputs) for each in nodes}

    def undo(self, graph: ir.Graph, tokens: Tokens, trials: Trials) -> None:
        """Unless the cache has changed more than what these nodes take."""
        products = {feed.node for attention in tokens.attention for feed in attention}
        now: dict[ir.Value, ir.Value | None] = {}

        def is_kept(old: ir.Value, new: ir.Value | None) -> bool:
            if old in now or old in self._inputs:
                return now.setdefault(old, new) is new
            now[old] = new
            # What depends on no token may be a copy, which is made for the new tokens only.
            was, node = old.producer(), new.producer() if new else None
            if not was or not node or node.graph is not graph or was in products or _differ(was, node):
                return False
            if len(node.inputs) != len(self._wiring[was]):
                return False
            return all(
                before is None
                or (before not in self._inputs and _is_steady(node, place, before, node is was, trials))
                or is_kept(before, after)
                for place, (before, after) in enumerate(zip(self._wiring[was], node.inputs, strict=True))
            )

        if all(old in tokens.layouts and is_kept(old, old) for old in self._outputs):
            self._put_back(graph, [old and now.get(old, old) for old in self._inputs], trials)

    def _put_back(self, graph: ir.Graph, inputs: list[ir.Value | None], trials: Trials) -> None:
        node = self.node
        for place, value in enumerate(inputs):
            node.replace_input_with(place, value)
        for old, new in zip(self._outputs, node.outputs, strict=True):
            new.shape, new.name, old.name = old.shape, old.name, f"{old.name}/replaced"
        graph.append(node)
        ir.convenience.replace_all_uses_with(self._outputs, node.outputs, replace_graph_outputs=True)
        pairs = zip([*self._inputs, *self._outputs], [*inputs, *node.outputs], strict=True)
        known = {new: trials[old] for old, new in pairs if old and new}
        declare_ranks(list(known), [(facts.dtype, len(facts.dims)) for facts in known.values()])


def _differ(was: ir.Node, node: ir.Node) -> bool:
    """A size that is read may now count the cached tokens too."""
    before, after = ((each.op_type, dict(each.attributes)) for each in (was, node))
    return before != after or node.op_type in ("Shape", "Size")


def _is_steady(node: ir.Node, place: int, before: ir.Value, is_original: bool, trials: Trials) -> bool:
    """Whether the op needs no telling of that input: a constant, or the shape of a result."""
    if place == 1 and node.op_type in ("Expand", "Reshape"):
        return True
    return trials[before].kind == Kind.CONSTANT and (is_original or node.inputs[place] is before)


class Substituted:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        found = [(node, body) for node in model.graph if (body := body_of(node, model))]
        self._expansions = [_Expansion(node, body) for node, body in found]

    def restore(self, tokens: Tokens, trials: Trials) -> None:
        """After the rewrite. The graph must then be sorted, and rid of unused nodes."""
        for expansion in reversed(self._expansions):
            expansion.undo(self._model.graph, tokens, trials)

    def finish(self) -> list[str]:
        """Returns the caveats."""
        drop_unused_bodies(self._model)
        lost = Counter(
            f"{each.node.domain}::{each.node.op_type}" for each in self._expansions if not each.node.graph
        )
        counts = ", ".join(f"{count} of {name}" for name, count in lost.items())
        advice = (
            "the cache changes these nodes, so they are standard ones again: {}; "
            "run dlop substitute once more"
        )
        return [advice.format(counts)] if lost else []
