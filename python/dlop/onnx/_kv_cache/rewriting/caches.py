"""A cache's input and output, and the way from a layer's keys or values into them and back."""

from typing import NamedTuple

import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.cut import CACHE_ORDER, Cut, Step
from dlop.onnx._kv_cache.analysis.tokens import Attention
from dlop.onnx._kv_cache.rewriting.builder import Builder
from dlop.onnx._kv_cache.rewriting.rows import Rows
from dlop.onnx._kv_cache.shapes.interface import PAST_LENGTH, TOTAL_LENGTH
from dlop.onnx._kv_cache.shapes.sizes import Dim, fixed
from dlop.onnx._kv_cache.shapes.trials import Trials

_ENCODER_LENGTHS = ("past_encoder_sequence_length", "new_encoder_sequence_length")


class Cache(NamedTuple):
    cut: Cut
    past: ir.Value
    present: ir.Value
    is_encoder: bool


def declare_caches(own: list[tuple[Cut, Cut]], cross: list[tuple[Cut, Cut]], trials: Trials) -> list[Cache]:
    """With Optimum's names, and in its order."""
    caches = []
    for layer in range(max(len(own), len(cross))):
        for side, pairs in (("decoder." if cross else "", own), ("encoder.", cross)):
            lengths = _ENCODER_LENGTHS if pairs is cross else (PAST_LENGTH, TOTAL_LENGTH)
            for part, cut in zip(Attention._fields, pairs[layer] if layer < len(pairs) else (), strict=False):
                past, present = (
                    ir.val(
                        f"{prefix}.{layer}.{side}{part}",
                        trials[cut.cached].dtype,
                        ir.Shape([trials.interface.batch, cut.heads, length, cut.feed.head_size]),
                    )
                    for prefix, length in zip(("past_key_values", "present"), lengths, strict=True)
                )
                caches.append(Cache(cut, past, present, pairs is cross))
    return caches


class Packing:
    def __init__(self, builder: Builder, rows: Rows, trials: Trials) -> None:
        self._build, self._rows, self._trials = builder, rows, trials

    def pack(self, cut: Cut, value: ir.Value) -> ir.Value:
        """Lays out the cut's tensor, with the new tokens only, as the cache is."""
        value = self._replay(cut.before, value, {})
        value = self._reshaped(value, self._trials[cut.tensor].dims, self._split(cut), self._build.new)
        return self._rearranged(value, cut.order, CACHE_ORDER)

    def unpack(self, cut: Cut, cache: ir.Value, replacements: dict[ir.Value, ir.Value]) -> ir.Value:
        """The whole cache as attention takes it. The scale of a dynamic quantisation joins `replacements`."""
        value = self._rearranged(cache, CACHE_ORDER, cut.order)
        value = self._reshaped(value, self._split(cut), self._trials[cut.tensor].dims, self._build.total)
        return self._replay(cut.after, value, replacements)

    def _split(self, cut: Cut) -> tuple[Dim, ...]:
        sizes = (self._trials.batches, fixed(cut.heads), cut.feed.length, fixed(cut.feed.head_size))
        return tuple(sizes[CACHE_ORDER.index(letter)] for letter in cut.order)

    def _reshaped(
        self, value: ir.Value, old: tuple[Dim, ...], new: tuple[Dim, ...], length: ir.Value
    ) -> ir.Value:
        if old == new:
            return value
        return self._build.op(
            "Reshape", value, self._build.vector([self._rows.size(dim, length) for dim in new])
        )

    def _rearranged(self, value: ir.Value, old: str, new: str) -> ir.Value:
        return value if old == new else self._build.op("Transpose", value, perm=tuple(map(old.index, new)))

    def _replay(self, steps: list[Step], value: ir.Value, replacements: dict[ir.Value, ir.Value]) -> ir.Value:
        for node, place in steps:
            copy = self._build.copy(node, [*node.inputs[:place], value, *node.inputs[place + 1 :]])
            replacements.update(zip(node.outputs[1:], copy.outputs[1:], strict=True))
            value = copy.outputs[0]
        return value
