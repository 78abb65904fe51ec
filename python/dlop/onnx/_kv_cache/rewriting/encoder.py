"""Computes the encoder's keys and values in a first step only, and takes them from the cache in the others.

A later step returns them empty, as Optimum's exports do: to return them whole, a runtime would copy them.
For the same reason an If cannot choose between the new and the cached ones: it holds their product too.
"""

import functools

import onnx_ir as ir

from dlop.onnx._kv_cache.rewriting.builder import Builder
from dlop.onnx._kv_cache.rewriting.caches import Cache, Packing
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials


class EncoderCache:
    """Comes after the graph's other edits, since it copies nodes as they are by then."""

    def __init__(self, builder: Builder, packing: Packing, caches: list[Cache], trials: Trials) -> None:
        self._build, self._packing, self._caches, self._trials = builder, packing, caches, trials

    def attach(self, graph: ir.Graph, nodes: list[ir.Node]) -> None:
        """`nodes` are those of the original graph, in order."""
        build = self._build
        held = build.op("Min", build.past, build.dimension(self._caches[0].past, 2))
        is_first = build.op("Equal", held, build.constant([0]))
        for group in self._groups(graph):
            computed = functools.partial(self._computed, group, nodes)
            build.choose(
                is_first, computed, functools.partial(self._emptied, group), [c.present for c in group]
            )

        readers: dict[ir.Node, list[Cache]] = {}
        for cache in self._caches:
            readers.setdefault(cache.cut.feed.node, []).append(cache)
        for node, caches in readers.items():
            scales = [
                value for cache in caches for step in cache.cut.after for value in step.node.outputs[1:]
            ]
            old = [*node.outputs, *scales]
            first, later = (functools.partial(self._read, node, caches, old, new) for new in (True, False))
            choice = build.choose(is_first, first, later)
            for value, replacement in zip(old, choice.outputs, strict=True):
                replacement.name, value.name = value.name, replacement.name
                replacement.type, replacement.shape = value.type, value.shape
                value.replace_all_uses_with(replacement, replace_graph_outputs=True)

    def _groups(self, graph: ir.Graph) -> list[list[Cache]]:
        """One If makes all, but for those that wait for a size which is read from a layer's tokens."""
        graph.sort()
        facts = self._trials.facts
        late = {value for value in facts if facts[value].kind == Kind.ACTIVATION and value.producer()}
        for node in graph:
            if not late.isdisjoint(node.inputs):
                late.update(node.outputs)
        together = [cache for cache in self._caches if cache.cut.tensor not in late]
        return [together] * bool(together) + [[cache] for cache in self._caches if cache.cut.tensor in late]

    def _computed(self, caches: list[Cache], nodes: list[ir.Node]) -> list[ir.Value]:
        """Copies all that leads from the encoder's inputs and the weights to the keys and values."""
        needed = {cache.cut.tensor for cache in caches}
        chosen = []
        for node in reversed(nodes):
            is_work = self._trials[node.outputs[0]].kind != Kind.ACTIVATION and node.op_type != "Constant"
            if is_work and not needed.isdisjoint(node.outputs):
                chosen.append(node)
                needed.update(filter(None, node.inputs))
        copies: dict[ir.Value, ir.Value] = {}
        for node in reversed(chosen):
            copy = self._build.copy(node, [value and copies.get(value, value) for value in node.inputs])
            copies.update(zip(node.outputs, copy.outputs, strict=True))
        cuts = [cache.cut for cache in caches]
        return [self._packing.pack(cut, copies.get(cut.tensor, cut.tensor)) for cut in cuts]

    def _emptied(self, caches: list[Cache]) -> list[ir.Value]:
        zero = self._build.constant([0])
        return [self._build.slice(cache.past, 2, zero, zero) for cache in caches]

    def _read(
        self, node: ir.Node, caches: list[Cache], wanted: list[ir.Value], is_new: bool
    ) -> list[ir.Value]:
        copies: dict[ir.Value, ir.Value] = {}
        fed = {
            cache.cut.feed.place: self._packing.unpack(
                cache.cut, cache.present if is_new else cache.past, copies
            )
            for cache in caches
        }
        inputs = [
            fed.get(place) or (each and copies.get(each, each)) for place, each in enumerate(node.inputs)
        ]
        copies.update(zip(node.outputs, self._build.copy(node, inputs).outputs, strict=True))
        return [copies[value] for value in wanted]
