"""Nodes that make a step fail, and say why, when a condition under which the cache is right does not hold.

ONNX has no assertion. A Reshape to the wrong size fails in every runtime, which then shows the node's name,
so that name is the message.
"""

import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.lengths import Conditions
from dlop.onnx._kv_cache.analysis.masks import Mask
from dlop.onnx._kv_cache.analysis.tokens import Span
from dlop.onnx._kv_cache.rewriting.builder import Builder
from dlop.onnx._kv_cache.rewriting.rows import Rows
from dlop.onnx._kv_cache.shapes.inference import reads_size
from dlop.onnx._kv_cache.shapes.sizes import LENGTHS
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials, operands
from dlop.onnx._refusal import describe

_BOOL, _FLOAT, _INT64 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT64


class Guards:
    def __init__(self, builder: Builder, rows: Rows, trials: Trials) -> None:
        self._build, self._rows, self._trials = builder, rows, trials
        self._checks: dict[str, list[ir.Value]] = {}
        self._copies: dict[tuple[ir.Value, ir.Value], ir.Value] = {}
        self._few = builder.constant([min(LENGTHS)])

    def guarded(self, tokens: ir.Value, conditions: Conditions) -> ir.Value:
        """The tokens, once every condition has been found to hold."""
        build = self._build
        if limit := conditions.limit:
            message = f"holds at most {limit.tokens} tokens, because of {describe(limit.node)}"
            self._require(message, build.op("Greater", build.total, build.constant([limit.tokens])))
        for node in conditions.whole:
            sizes = [self._rows.size(dim, build.total) for dim in self._trials[node.outputs[0]].dims]
            is_whole = build.op("Equal", build.op("Shape", node.outputs[0]), build.vector(sizes))
            self._require(
                f"is full: {describe(node)} reaches the end of its table", build.op("Not", is_whole)
            )
        for value, cause in conditions.linear.items():
            message = f"cannot take this input, for which {describe(cause)} gives a size by another rule"
            self._require(message, self._differs(value, value, self._by_rule(value, build.total)))
        for value, cause in conditions.unchanged.items():
            self._require_unchanged(value, cause)
        for mask in conditions.masks:
            self._require_hiding(mask)
        if not self._checks:
            return tokens
        shape = build.op("Shape", tokens)
        for message, faults in self._checks.items():
            flags = build.cast(build.vector(faults), _INT64, _BOOL)
            size = build.op("Add", build.op("ReduceSum", flags), build.constant([1]))
            zero = build.op("Reshape", build.constant([0]), size)
            check = zero.producer()
            assert check is not None
            check.name = f"The KV cache {message}"
            shape = build.op("Add", shape, zero)
        return build.op("Reshape", tokens, shape)

    def _require_unchanged(self, value: ir.Value, cause: ir.Node) -> None:
        """No step passes the switch, not even a first one. So any part of any cache is right to use.

        The cache keeps no positions. So each step also shows that its own act like those counted from 0.
        """
        build, now = self._build, value
        if self._trials.interface.positions in self._trials[value].reads:
            now = self._at_length(value, build.total)
            message = (
                f"needs position_ids that count the unmasked tokens from 0, because of {describe(cause)}"
            )
            self._require(message, self._differs(value, value, now))
        message = (
            f"cannot take this many tokens: at this length {describe(cause)} changes the keys and values of "
            "earlier tokens. Use fewer tokens, or the model without a cache"
        )
        if not self._trials.sequence_axes(value):
            self._require(message, self._differs(value, now, self._at_length(value, self._few)))
            return

        def differs_at(length: ir.Value) -> ir.Value:
            before = self._at_length(value, length)
            origin = build.constant([0] * len(self._trials[value].dims))
            return self._differs(value, build.op("Slice", now, origin, build.op("Shape", before)), before)

        # A few tokens do not show the elements of later ones, so it is compared at each length in this step.
        one = build.constant([1])
        first = build.op("Where", build.op("Less", build.past, one), one, build.past)
        self._require(message, build.any_in_range(first, build.total, differs_at))

    def _require_hiding(self, mask: Mask) -> None:
        """No earlier token may see a new one. Padding is left out, since no real token sees it."""
        build, facts, padding = self._build, self._trials[mask.value], self._trials.interface.mask

        def along(axis: int) -> list[int]:
            return [-1 if each == axis else 1 for each in range(len(facts.dims))]

        columns = build.cast(self._rows.of(mask.value, Span(mask.key_axis)), _FLOAT, facts.dtype)
        threshold = build.constant(mask.threshold, _FLOAT)
        is_seen = build.op("Greater" if mask.hides_below else "Less", columns, threshold)
        queries = build.reshape(build.count(build.constant([0]), build.total), along(mask.query_axis))
        keys = build.reshape(build.count(build.past, build.total), along(mask.key_axis))
        faults = build.op("And", is_seen, build.op("Greater", keys, queries))
        if padding and min(mask.query_axis, mask.key_axis) and facts.dims[0] == self._trials.batches:
            is_real = build.cast(padding, _BOOL, self._trials[padding].dtype)
            is_real_and_new = build.slice(is_real, 1, build.past, build.total)
            for flags, axis in ((is_real, mask.query_axis), (is_real_and_new, mask.key_axis)):
                faults = build.op("And", faults, build.reshape(flags, [0, *along(axis)[1:]]))
        self._require(
            f"cannot take this input, for which {describe(mask.user)} lets tokens see later ones", faults
        )

    def _require(self, message: str, faults: ir.Value) -> None:
        self._checks.setdefault(message, []).append(self._build.reshape(faults, [-1]))

    def _differs(self, like: ir.Value, *pair: ir.Value) -> ir.Value:
        build, dtype = self._build, self._trials[like].dtype
        wide = dtype if dtype.bitwidth >= 32 else _FLOAT  # Runtimes compare few narrow types.
        return build.op("Not", build.op("Equal", *(build.cast(each, wide, dtype) for each in pair)))

    def _by_rule(self, value: ir.Value, length: ir.Value) -> ir.Value:
        entries = self._trials.entries(value)
        assert entries is not None
        return self._rows.tensor(value, entries, length)

    def _at_length(self, wanted: ir.Value, length: ir.Value) -> ir.Value:
        """What the tensor is for the first `length` tokens, with positions that count them.

        For `_few`, it is what a trial has: that many tokens with no padding, whatever the step's own are.
        """
        stack = [wanted]
        while stack:
            value = stack[-1]
            node = value.producer()
            if (value, length) in self._copies:
                stack.pop()
            elif node is None or self._trials[value].kind == Kind.CONSTANT:
                self._copies[value, length] = self._input_at_length(value, length)
            elif reads_size(node, self._trials) and self._trials.entries(value) is not None:
                self._copies[value, length] = self._by_rule(value, length)
            elif missing := [each for _, each in operands(node) if (each, length) not in self._copies]:
                stack += missing
            else:
                inputs = [each and self._copies.get((each, length), each) for each in node.inputs]
                copy = node if inputs == list(node.inputs) else self._build.copy(node, inputs)
                self._copies.update(zip(((old, length) for old in node.outputs), copy.outputs, strict=True))
        return self._copies[wanted, length]

    def _input_at_length(self, value: ir.Value, length: ir.Value) -> ir.Value:
        build, interface = self._build, self._trials.interface
        zero, one = build.constant([0]), build.constant([1])
        if value is interface.mask and length is self._few:
            shape = build.vector([build.batch, length])
            return build.op("Expand", build.constant(1, self._trials[value].dtype), shape)
        if value is interface.mask:
            return build.slice(value, 1, zero, length)
        if value is not interface.positions:
            return value
        if mask := interface.mask:
            real = build.cast(self._input_at_length(mask, length), _INT64, self._trials[mask].dtype)
            earlier = build.op("Sub", build.op("CumSum", real, build.constant(1)), real)
            positions = build.op("Mul", earlier, real)  # Padding at the end must not count as one more token.
        else:
            positions = build.op("Expand", build.count(zero, length), build.vector([build.batch, one]))
        return build.cast(positions, self._trials[value].dtype)
