"""Computes the encoder's keys and values in a first step only, and takes them from the cache in the others.

A later step returns them empty, as Optimum's exports do: to return them whole, a runtime would copy them.
For the same reason an If cannot choose between the new and the cached ones, so it holds the attention too.
"""

from functools import partial

import onnx_ir as ir

from dlop.onnx._kv_cache.rewriting.builder import Builder
from dlop.onnx._kv_cache.rewriting.caches import Cache, Packing
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials


class EncoderCache:
    """Comes after the graph's other edits, since it copies nodes as they are by then."""

    def __init__(self, graph: ir.Graph, builder: Builder, packing: Packing, trials: Trials) -> None:
        graph.sort()
        self._nodes = list(graph)
        self._places = {node: place for place, node in enumerate(self._nodes)}
        self._build, self._packing, self._trials = builder, packing, trials

    def attach(self, caches: list[Cache]) -> None:
        """`caches` has each layer's keys, then its values."""
        build = self._build
        held = build.op("Mul", build.past, build.dimension(caches[0].past, 2))
        is_first = build.op("Equal", held, build.constant([0]))
        for group in self._groups(caches):
            presents = [cache.present for cache in group]
            build.choose(is_first, partial(self._computed, group), partial(self._emptied, group), presents)

        layers: dict[ir.Node, list[Cache]] = {}
        for keys, values in zip(caches[::2], caches[1::2], strict=True):
            layers.setdefault(keys.cut.feed.node, []).extend((keys, values))
        for layer in layers.values():
            nodes, results = self._attention(layer)
            first, later = (partial(self._attended, layer, nodes, results, new) for new in (True, False))
            for old, new in zip(results, build.choose(is_first, first, later).outputs, strict=True):
                new.name, old.name, new.type, new.shape = old.name, new.name, old.type, old.shape
                old.replace_all_uses_with(new, replace_graph_outputs=True)

    def _is_activation(self, value: ir.Value) -> bool:
        return value in self._trials.facts and self._trials[value].kind == Kind.ACTIVATION

    def _groups(self, caches: list[Cache]) -> list[list[Cache]]:
        """One If makes all, but for those that wait for a size which is read from a layer's tokens."""
        late: set[ir.Value] = set()
        for node in self._nodes:
            if self._is_activation(node.outputs[0]) or not late.isdisjoint(node.inputs):
                late.update(node.outputs)
        together = [cache for cache in caches if cache.cut.tensor not in late]
        return [together] * bool(together) + [[cache] for cache in caches if cache.cut.tensor in late]

    def _computed(self, caches: list[Cache]) -> list[ir.Value]:
        """Copies all that leads from the encoder's inputs and the weights to the keys and values."""
        needed, chosen = {cache.cut.tensor for cache in caches}, []
        for node in reversed(self._nodes):
            is_original = node.outputs[0] in self._trials.facts
            is_work = is_original and node.op_type != "Constant" and not self._is_activation(node.outputs[0])
            if is_work and not needed.isdisjoint(node.outputs):
                chosen.append(node)
                needed.update(filter(None, node.inputs))
        copies: dict[ir.Value, ir.Value] = {}
        for node in reversed(chosen):
            self._build.copy_among(node, copies)
        return [self._packing.pack(each.cut, copies.get(each.cut.tensor, each.cut.tensor)) for each in caches]

    def _emptied(self, caches: list[Cache]) -> list[ir.Value]:
        zero = self._build.constant([0])
        return [self._build.slice(cache.past, 2, zero, zero) for cache in caches]

    def _attention(self, layer: list[Cache]) -> tuple[list[ir.Node], list[ir.Value]]:
        """The nodes from the keys' product to the values', and what the rest of the graph takes from them."""
        products = {cache.cut.feed.node for cache in layer}
        steps = {step.node for cache in layer for step in cache.cut.after}
        places = [self._places[node] for node in products | steps]
        made = {
            scale: None for node in sorted(steps, key=self._places.__getitem__) for scale in node.outputs[1:]
        }
        nodes = []
        for node in self._nodes[min(places) : max(places) + 1]:
            if node in products or any(value in made for value in node.inputs):
                nodes.append(node)
                made.update(dict.fromkeys(node.outputs))
        inside = set(nodes)
        return nodes, [
            each for each in made if each.is_graph_output() or not inside.issuperset(each.consumers())
        ]

    def _attended(
        self, layer: list[Cache], nodes: list[ir.Node], results: list[ir.Value], is_new: bool
    ) -> list[ir.Value]:
        copies: dict[ir.Value, ir.Value] = {}
        fed: dict[ir.Node, dict[int, ir.Value]] = {}
        for cut, past, present, _ in layer:
            unpacked = self._packing.unpack(cut, present if is_new else past, copies)
            fed.setdefault(cut.feed.node, {})[cut.feed.place] = unpacked
        for node in nodes:
            copy = self._build.copy_among(node, copies)
            for place, value in fed.get(node, {}).items():
                copy.replace_input_with(place, value)
        return [copies[value] for value in results]
