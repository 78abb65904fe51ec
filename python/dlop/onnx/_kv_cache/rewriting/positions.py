"""The positions of the cached tokens, which the cache does not keep.

Most models read only the new tokens' positions. For one that reads the others too, every step requires
positions that count the real tokens, and so each later step knows them.
"""

from collections.abc import Iterable

import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import RESHAPES, axis_map
from dlop.onnx._kv_cache.rewriting.builder import Builder
from dlop.onnx._kv_cache.shapes.trials import Trials, operands

_INT64 = ir.DataType.INT64


def counted_positions(build: Builder, mask: ir.Value | None, length: ir.Value, trials: Trials) -> ir.Value:
    """For each of `length` tokens, how many unmasked ones come before it. Padding has 0."""
    given, padding = trials.interface.positions, trials.interface.mask
    assert given is not None
    if mask and padding:
        real = build.cast(mask, _INT64, trials[padding].dtype)
        earlier = build.op("Sub", build.op("CumSum", real, build.constant(1)), real)
        positions = build.op("Mul", earlier, real)
    else:
        shape = build.vector([build.batch, build.constant([1])])
        positions = build.op("Expand", build.count(build.constant([0]), length), shape)
    return build.cast(positions, trials[given].dtype)


def padded_positions(build: Builder, new: ir.Value) -> ir.Value:
    """For a model that reads only the size of all positions, or the largest of them."""
    pads = build.vector([build.constant([0]), build.past, build.constant([0, 0])])
    return build.op("Pad", new, pads, mode="edge")


def reads_own_position(value: ir.Value, trials: Trials) -> bool:
    """Whether the tensor has an entry for each token, which the positions of the others do not change."""
    given, stack, seen = trials.interface.positions, [value], set()
    while stack:
        value = stack.pop()
        if value in seen or (node := value.producer()) is None:
            continue
        seen.add(value)
        if len(trials.sequence_axes(value)) != 1 or mixes_positions(node, trials):
            return False
        stack += [source for _, source in operands(node) if given in trials[source].reads]
    return True


def mixes_positions(node: ir.Node, trials: Trials) -> bool:
    """Whether a token's position may reach the node's entries for other tokens."""
    return node.op_type not in RESHAPES and any(
        not (axis_map(node, place, trials) or {}).keys() >= set(trials.sequence_axes(source))
        for place, source in operands(node)
        if trials.interface.positions in trials[source].reads
    )


def reach(results: Iterable[ir.Value | None], given: ir.Value, harmless: set[ir.Value]) -> bool:
    """Whether the cached tokens' positions reach the results, other than by way of `harmless`."""
    stack, seen = list(filter(None, results)), set(harmless)
    while stack:
        if (value := stack.pop()) is given:
            return True
        if value not in seen and (node := value.producer()) and node.op_type not in ("Shape", "Size"):
            seen.add(value)
            stack += [each for _, each in operands(node)]
    return False
