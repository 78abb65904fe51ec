"""Nodes that make a step fail, and say why, when a condition under which the cache is right does not hold.

ONNX has no assertion. A Reshape to the wrong size fails in every runtime, which then shows the node's name,
so that name is the message.
"""

import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.lengths import Conditions
from dlop.onnx._kv_cache.refusal import describe
from dlop.onnx._kv_cache.rewriting.builder import Builder
from dlop.onnx._kv_cache.rewriting.rows import Rows
from dlop.onnx._kv_cache.shapes.inference import reads_size
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials, operands

_BOOL, _INT64 = ir.DataType.BOOL, ir.DataType.INT64


class Guards:
    def __init__(self, builder: Builder, rows: Rows, trials: Trials) -> None:
        self._build, self._rows, self._trials = builder, rows, trials
        self._checks: dict[str, list[ir.Value]] = {}
        self._copies: dict[tuple[ir.Value, ir.Value], ir.Value] = {}

    def guarded(self, tokens: ir.Value, conditions: Conditions) -> ir.Value:
        """The tokens, once every condition has been found to hold."""
        build = self._build
        if limit := conditions.limit:
            message = f"holds at most {limit.tokens} tokens, because of {describe(limit.node)}"
            self._checks[message] = [build.op("Greater", build.total, build.constant([limit.tokens]))]
        for value, cause in conditions.linear.items():
            message = f"cannot take this input, for which {describe(cause)} gives a size by another rule"
            self._require_equal(message, value, value, self._by_rule(value, build.total))
        for value, cause in conditions.unchanged.items():
            self._require_unchanged(value, cause)
        if not self._checks:
            return tokens
        shape = build.op("Shape", tokens)
        for message, faults in self._checks.items():
            flags = build.cast(build.vector(faults), _INT64, _BOOL)
            size = build.op("Add", build.op("ReduceSum", flags), build.constant([1]))
            zero = build.op("Reshape", build.constant([0]), size)
            node = zero.producer()
            assert node is not None
            node.name = f"The KV cache {message}"
            shape = build.op("Add", shape, zero)
        return build.op("Reshape", tokens, shape)

    def _require_unchanged(self, value: ir.Value, cause: ir.Node) -> None:
        """Each step compares the tensor with the last step's, and so with that of the first.

        The cache keeps no positions. So each step also shows that its own act like those counted from 0,
        which the next step can make again.
        """
        build, now = self._build, value
        if self._trials.interface.positions in self._trials[value].reads:
            now = self._at_length(value, build.total)
            message = (
                f"needs position_ids that count the unmasked tokens from 0, because of {describe(cause)}"
            )
            self._require_equal(message, value, value, now)
        is_filled = build.op("Greater", build.past, build.constant([0]))
        before = self._at_length(value, build.op("Where", is_filled, build.past, build.total))
        if self._trials.sequence_axes(value):
            origin = build.constant([0] * len(self._trials[value].dims))
            now = build.op("Slice", now, origin, build.op("Shape", before))
        message = (
            f"is out of date: at this length {describe(cause)} changes the keys and values of earlier "
            "tokens. Run all the tokens again with an empty cache"
        )
        self._require_equal(message, value, now, before)

    def _require_equal(self, message: str, like: ir.Value, *pair: ir.Value) -> None:
        build, dtype = self._build, self._trials[like].dtype
        wide = dtype if dtype.bitwidth >= 32 else ir.DataType.FLOAT  # Runtimes compare few narrow types.
        differs = build.op("Not", build.op("Equal", *(build.cast(each, wide, dtype) for each in pair)))
        self._checks.setdefault(message, []).append(build.reshape(differs, [-1]))

    def _by_rule(self, value: ir.Value, length: ir.Value) -> ir.Value:
        entries = self._trials.entries(value)
        assert entries is not None
        return self._rows.tensor(value, entries, length)

    def _at_length(self, wanted: ir.Value, length: ir.Value) -> ir.Value:
        """What the tensor is for the first `length` tokens, with positions that count them."""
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
        if value is interface.mask:
            return build.slice(value, 1, zero, length)
        if value is not interface.positions:
            return value
        if mask := interface.mask:
            real = build.cast(build.slice(mask, 1, zero, length), _INT64, self._trials[mask].dtype)
            earlier = build.op("Sub", build.op("CumSum", real, build.constant(1)), real)
            positions = build.op("Mul", earlier, real)  # Padding at the end must not count as one more token.
        else:
            positions = build.op("Expand", build.count(zero, length), build.vector([build.batch, one]))
        return build.cast(positions, self._trials[value].dtype)
