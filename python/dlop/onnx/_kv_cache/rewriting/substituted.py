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
        taken: dict[ir.Value, ir.Value | None] = {}
        pending, seen = list(self._outputs), set()
        while pending:
            node = pending.pop().producer()
            if node in seen:
                continue
            seen.add(node)
            if not node or node.graph is not graph or node in products or node.op_type in ("Shape", "Size"):
                return
            for place, old in enumerate(self._wiring[node]):
                new = node.inputs[place]
                if old is None or (old not in self._inputs and _is_steady(node, place, old, trials)):
                    continue
                if old in self._inputs and taken.setdefault(old, new) is new:
                    continue
                if old in self._inputs or new is not old:
                    return
                pending.append(old)
        if any(old not in tokens.layouts for old in self._outputs):
            return
        self._put_back(graph, [old and taken.get(old, old) for old in self._inputs], trials)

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


def _is_steady(node: ir.Node, place: int, value: ir.Value, trials: Trials) -> bool:
    """Whether the op would come to the same without being told: a constant, or the shape of a result."""
    is_target = place == 1 and node.op_type in ("Expand", "Reshape")
    return is_target or trials[value].kind == Kind.CONSTANT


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
