"""The edits that give an analysed graph its cache.

With S new tokens and T in all, activations keep running on S. Whatever depends only on sizes, the
mask and the positions runs as it would on T, and is narrowed where it meets the queries.
"""

import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.lengths import Conditions
from dlop.onnx._kv_cache.analysis.tokens import PICKS, Span, Tokens
from dlop.onnx._kv_cache.rewriting.builder import Builder
from dlop.onnx._kv_cache.rewriting.caches import Cache, Packing
from dlop.onnx._kv_cache.rewriting.encoder import EncoderCache
from dlop.onnx._kv_cache.rewriting.guards import Guards
from dlop.onnx._kv_cache.rewriting.positions import (
    counted_positions,
    mixes_positions,
    padded_positions,
    reach,
    reads_own_position,
)
from dlop.onnx._kv_cache.rewriting.rows import Rows
from dlop.onnx._kv_cache.shapes.inference import reads_size
from dlop.onnx._kv_cache.shapes.interface import ENCODER_LENGTH, TOTAL_LENGTH, declared
from dlop.onnx._kv_cache.shapes.sizes import LENGTHS, fixed
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials, operand
from dlop.onnx._operators import is_plugin


class Rewrite:
    def __init__(self, graph: ir.Graph, trials: Trials, tokens: Tokens, caches: list[Cache]) -> None:
        self._graph, self._trials, self._tokens, self._caches = graph, trials, tokens, caches
        self._nodes = list(graph)
        graph.inputs.extend(cache.past for cache in caches)
        self._build = Builder(graph, trials.interface, caches[0].past)
        self._rows = Rows(self._build, trials)
        self._packing = Packing(self._build, self._rows, trials)

    def apply(self, conditions: Conditions) -> None:
        # All new nodes are made before an old one is rewired, since the analysis knows only the old.
        inputs = {
            node: self._narrowed_inputs(node)
            for node in self._nodes
            if node.outputs[0] in self._tokens.layouts
        }
        replacements = self._total_sizes()
        for cache in self._caches:
            if not cache.is_encoder:
                inputs[cache.cut.feed.node][cache.cut.feed.place] = self._attach(cache, replacements)
        guards = Guards(self._build, self._rows, self._trials)
        guards.require(conditions)
        positions = self._all_positions(inputs, replacements, guards, conditions)
        for keys, largest in conditions.masks.products.items():
            guards.limit_product(keys, largest, inputs[keys.node])
        tokens = self._trials.interface.tokens
        guarded = guards.guarded(tokens)

        for node, values in inputs.items():
            node.resize_inputs(len(values))
            for place, value in enumerate(values):
                node.replace_input_with(place, guarded if value is tokens else value)
        if positions and (given := self._trials.interface.positions):
            kept = self._rows.of(given, Span(1)).producer()
            for node, place in [use for use in given.uses() if use.node is not kept]:
                node.replace_input_with(place, positions)
        for old, new in replacements.items():
            old.replace_all_uses_with(new)
        self._redeclare()
        if encoder := [cache for cache in self._caches if cache.is_encoder]:
            EncoderCache(self._graph, self._build, self._packing, self._trials).attach(encoder)
        self._graph.outputs.extend(cache.present for cache in self._caches)

    def _redeclare(self) -> None:
        interface = self._trials.interface
        if mask := interface.mask:
            mask.shape = ir.Shape([declared(mask)[0], TOTAL_LENGTH])
        for value, axis in interface.encoder_axes.items():
            if (dims := declared(value))[axis] == interface.length:
                value.shape = ir.Shape([*dims[:axis], ENCODER_LENGTH, *dims[axis + 1 :]])
        # A runtime reuses buffers by their declared sizes, in which one name now stands for two lengths.
        for node in self._nodes:
            for value in node.outputs:
                layout = self._tokens.layouts.get(value)
                if value.is_graph_output():
                    if layout and layout.keys and value.shape:
                        axes = enumerate(declared(value))
                        value.shape = ir.Shape(
                            [TOTAL_LENGTH if a == layout.keys.axis else d for a, d in axes]
                        )
                elif not (is_plugin(node) and layout and not layout.keys):
                    value.shape = value.type = None

    def _total_sizes(self) -> dict[ir.Value, ir.Value]:
        """For each reading of a tensor's sizes, what it would be with all the tokens."""
        build, trials = self._build, self._trials
        sizes = {}
        for node in self._nodes:
            if not reads_size(node, trials) or (entries := trials.entries(node.outputs[0])) is None:
                continue
            output, source = node.outputs[0], operand(node, 0)
            if trials[source].guessed or not all(map(trials.fit, entries)):
                if trials[source].kind != Kind.ACTIVATION:
                    continue
                # Only the growing sizes are sure, so the others are still read as the model runs.
                grows = [trials.grows(entry) for entry in entries]
                known = [
                    self._rows.size(e if g else fixed(0), build.total)
                    for e, g in zip(entries, grows, strict=True)
                ]
                read = build.copy(node, node.inputs).outputs[0]
                size = build.op("Where", build.constant(grows, ir.DataType.BOOL), build.vector(known), read)
                shape = trials[output].shape(0)
                sizes[output] = size if len(shape) == 1 else build.reshape(size, shape)
            else:
                sizes[output] = self._rows.tensor(output, entries, build.total)
        return sizes

    def _narrowed_inputs(self, node: ir.Node) -> list[ir.Value | None]:
        layout = self._tokens.layouts[node.outputs[0]]
        if node.op_type == "Attention" and not node.domain:
            return [*node.inputs[:3], self._attention_mask(node)]
        if layout.queries:
            inputs = self._rows.inputs(node, layout.queries)
            if node.op_type == "RotaryEmbedding" and not node.domain and not any(inputs[3:]):
                # PyTorch exports one table for the whole batch, which ONNX Runtime does not broadcast.
                batch = self._build.vector([self._build.batch, self._build.constant([1, 1])])
                inputs[1:3] = [table and self._build.op("Expand", table, batch) for table in inputs[1:3]]
            return inputs
        inputs = list(node.inputs)
        if layout.last_only and node.op_type in PICKS and not node.domain:
            facts, entries = self._trials[operand(node, 1)], self._trials.entries(operand(node, 1))
            if entries and facts.kind == Kind.AUXILIARY:
                inputs[1] = self._rows.tensor(operand(node, 1), entries, self._build.new)
        return inputs

    def _attention_mask(self, node: ir.Node) -> ir.Value | None:
        """Takes over the node's `is_causal` and windows, which would count the new queries from 0."""
        build, trials = self._build, self._trials
        mask = node.inputs[3] if len(node.inputs) > 3 else None
        dims, dtype = (trials[mask].dims, trials[mask].dtype) if mask else ((), ir.DataType.BOOL)
        if mask and dims[-2:-1] == (LENGTHS,):
            mask = self._rows.of(mask, Span(len(dims) - 2))

        left, right = (node.attributes.get_int(f"{side}_window_size", -1) for side in ("left", "right"))
        right = 0 if node.attributes.get_int("is_causal") else right
        for name in ("is_causal", "left_window_size", "right_window_size"):
            node.attributes.pop(name, None)
        queries = build.reshape(build.count(build.past, build.total), [-1, 1])
        ahead = build.op("Sub", build.count(build.constant([0]), build.total), queries)
        limits = [build.op("LessOrEqual", ahead, build.constant(right))] * (right >= 0)
        limits += [build.op("GreaterOrEqual", ahead, build.constant(-left))] * (left >= 0)
        for allowed in limits:
            if dtype == ir.DataType.BOOL:
                mask = build.op("And", mask, allowed) if mask else allowed
            elif mask:
                mask = build.op("Where", allowed, mask, build.constant(-float("inf"), dtype))
        return mask

    def _attach(self, cache: Cache, replacements: dict[ir.Value, ir.Value]) -> ir.Value:
        """Appends the new keys or values to the cache, and returns all of them as attention takes them."""
        joined, name = [cache.past, self._packing.pack(cache.cut, cache.cut.tensor)], cache.present.name
        self._graph.append(
            ir.node("Concat", joined, {"axis": 2}, outputs=[cache.present], name=f"kv_cache/{name}")
        )
        return self._packing.unpack(cache.cut, cache.present, replacements)

    def _all_positions(
        self,
        inputs: dict[ir.Node, list[ir.Value | None]],
        sizes: dict[ir.Value, ir.Value],
        guards: Guards,
        conditions: Conditions,
    ) -> ir.Value | None:
        """Those of the cached tokens and the new ones, if the model takes positions."""
        build, interface = self._build, self._trials.interface
        if (given := interface.positions) is None:
            return None
        new = self._rows.of(given, Span(1))
        results = [*(each for values in inputs.values() for each in values), *self._graph.outputs]
        own = (rows for rows, whole in self._rows.made.items() if reads_own_position(whole, self._trials))
        harmless = {*own, *self._tokens.layouts, *sizes, *conditions.of_largest_position}
        if not reach([*results, *guards.faults], given, harmless):
            return padded_positions(build, new)
        counted = counted_positions(build, interface.mask, build.total, self._trials)
        # The position of padding does not matter if it stays in that token's row and column of the scores.
        spares_padding = conditions.masks.hides_padding and not any(
            facts.kind == Kind.AUXILIARY and given in facts.reads and mixes_positions(node, self._trials)
            for node in self._nodes
            for facts in [self._trials[node.outputs[0]]]
        )
        guards.require_counted(new, counted, spares_padding)
        return build.op("Concat", build.slice(counted, 1, build.constant([0]), build.past), new, axis=1)
