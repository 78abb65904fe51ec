"""Nodes that make a step fail, and say why, when a condition under which the cache is right does not hold.

ONNX has no assertion. A Reshape to the wrong size fails in every runtime, which then shows the node's name,
so that name is the message.
"""

import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import FACTORS, labels
from dlop.onnx._kv_cache.analysis.bounds import Pairs
from dlop.onnx._kv_cache.analysis.lengths import Conditions
from dlop.onnx._kv_cache.analysis.margins import Ceiling
from dlop.onnx._kv_cache.analysis.motion import rounding
from dlop.onnx._kv_cache.analysis.slopes import ENDLESS
from dlop.onnx._kv_cache.analysis.tokens import Feed, Span
from dlop.onnx._kv_cache.rewriting.builder import Builder
from dlop.onnx._kv_cache.rewriting.positions import counted_positions
from dlop.onnx._kv_cache.rewriting.rows import Rows
from dlop.onnx._kv_cache.shapes.inference import reads_size
from dlop.onnx._kv_cache.shapes.sizes import LENGTHS, Dim, fixed, is_fixed, quotient
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials, operand, operands
from dlop.onnx._refusal import describe

_BOOL, _FLOAT, _INT64 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT64
_ORDERS = {Pairs.LATER: "Greater", Pairs.OWN: "Equal", Pairs.PADDING: "Less"}


def _along(axis: int, dims: tuple[Dim, ...]) -> list[int]:
    return [-1 if each == axis else 1 for each in range(len(dims))]


class Guards:
    def __init__(self, builder: Builder, rows: Rows, trials: Trials) -> None:
        self._build, self._rows, self._trials = builder, rows, trials
        self._checks: dict[str, list[ir.Value]] = {}
        self._copies: dict[tuple[ir.Value, ir.Value], ir.Value] = {}
        self._few = builder.constant([min(LENGTHS)])

    @property
    def faults(self) -> list[ir.Value]:
        return [each for faults in self._checks.values() for each in faults]

    def guarded(self, tokens: ir.Value) -> ir.Value:
        """The tokens, once all that was required has been found to hold."""
        return self._after(tokens, self._checks) if self._checks else tokens

    def require(self, conditions: Conditions) -> None:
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
        for (table, axis), user in conditions.even.items():
            self._require_even(table, axis, user)
        for ceiling, user in conditions.masks.ceilings.items():
            self._require_below(ceiling, user, conditions)

    def require_counted(self, new: ir.Value, counted: ir.Value, spares_padding: bool) -> None:
        build, given = self._build, self._trials.interface.positions
        assert given is not None
        faults = self._differs(given, new, build.slice(counted, 1, build.past, build.total))
        if is_real := spares_padding and self._real_tokens(build.past, self._trials[given].dims, 1):
            faults = build.op("And", faults, is_real)
        padding = "" if is_real else " with 0 for padding,"
        self._require(
            f"needs position_ids that count the unmasked tokens from 0,{padding} "
            "because the model reads the positions of cached tokens",
            faults,
        )

    def limit_product(self, keys: Feed, largest: float, inputs: list[ir.Value | None]) -> None:
        """Makes the product, which will take `inputs`, wait for a check of the new queries and keys.

        An earlier query is gone when a later key comes, so each of the two must be short enough by itself.
        """
        build, node, faults = self._build, keys.node, []
        places = (0, 1) if node.op_type == "Attention" else FACTORS[node.op_type]
        for side, place in enumerate(places):
            value, facts = inputs[place], self._trials[operand(node, place)]
            assert value is not None
            if place == keys.place and facts.dims[keys.span.axis] == LENGTHS:
                value = build.slice(value, keys.span.axis, build.past, build.total)
            features: tuple[int, ...] = (-1,)
            if node.op_type != "Attention":
                *terms, output = labels(node, self._trials)
                features = tuple(axis for axis, label in enumerate(terms[side]) if label not in output)
            squares = self._reduced("ReduceSumSquare", build.cast(value, _FLOAT, facts.dtype), features)
            faults.append(build.reshape(build.op("Greater", squares, build.constant(largest, _FLOAT)), [-1]))
        message = f"cannot take this input, for which the scores of {describe(node)} may outweigh their mask"
        queries = next(place for place in places if place != keys.place)
        inputs[queries] = self._after(inputs[queries], {message: faults})  # type: ignore[arg-type]

    def _after(self, value: ir.Value, checks: dict[str, list[ir.Value]]) -> ir.Value:
        build = self._build
        # Not a constant, or a check of constants would fail as the model loads, and without its message.
        one = build.op("Sign", build.total)
        shape = build.op("Shape", value)
        for message, faults in checks.items():
            flags = build.cast(build.vector(faults), _INT64, _BOOL)
            size = build.op("Add", build.op("ReduceSum", flags), one)
            zero = build.op("Reshape", build.constant([0]), size)
            check = zero.producer()
            assert check is not None
            check.name = f"The KV cache {message}"
            shape = build.op("Add", shape, zero)
        return build.op("Reshape", value, shape)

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

    def _require_below(self, ceiling: Ceiling, user: ir.Node, conditions: Conditions) -> None:
        """For the pairs that this step adds or changes."""
        value, axes, pairs, sign, limit = ceiling
        build, facts = self._build, self._trials[value]
        # The later token of a pair is a new one.
        spans = [axis for axis in axes if axis is not None and facts.dims[axis] == LENGTHS]
        starts = dict.fromkeys(spans, build.constant([0]))
        if spans and value not in conditions.shifting:
            new = spans[0 if pairs == Pairs.PADDING else -1]
            value, starts[new] = self._rows.of(value, Span(new)), build.past
        pair = build.cast(value, _FLOAT, facts.dtype), build.constant(sign * limit, _FLOAT)
        faults = build.op("Greater" if sign > 0 else "Less", *pair)
        if len(spans) == 2:
            queries, keys = (
                build.reshape(build.count(starts[axis], build.total), _along(axis, facts.dims))
                for axis in spans
            )
            faults = build.op("And", faults, build.op(_ORDERS[pairs], keys, queries))
        has_queries = axes.query in spans or (spans and pairs == Pairs.OWN)
        spares_padding = has_queries and conditions.masks.hides_padding
        if spares_padding and (is_real := self._real_tokens(starts[spans[0]], facts.dims, spans[0])):
            faults = build.op("And", faults, is_real)
        if pairs == Pairs.PADDING:
            is_real = self._real_tokens(starts[axes.key], facts.dims, axes.key) if axes.key in spans else None
            faults = build.op("And", faults, build.op("Not", is_real or self._is_unpadded()))
        seen = "padding" if pairs == Pairs.PADDING else "later ones"
        self._require(f"cannot take this input, for which {describe(user)} lets tokens see {seen}", faults)

    def _is_unpadded(self) -> ir.Value:
        build, padding = self._build, self._trials.interface.mask
        assert padding is not None
        least = build.op("ReduceMin", build.cast(padding, _FLOAT, self._trials[padding].dtype), keepdims=0)
        return build.cast(least, _BOOL, _FLOAT)

    def _real_tokens(self, start: ir.Value, dims: tuple[Dim, ...], axis: int) -> ir.Value | None:
        """Flags for the tokens from `start` on, laid out for a tensor of those dims, if it has the batch."""
        build, trials, padding = self._build, self._trials, self._trials.interface.mask
        if padding is None:
            return None
        flags = build.slice(build.cast(padding, _BOOL, trials[padding].dtype), 1, start, build.total)
        if trials.batches == fixed(1):
            return build.reshape(flags, _along(axis, dims))
        heads = quotient(dims[0], trials.batches)
        if not (axis and heads and is_fixed(heads)):
            return None
        if heads != fixed(1):
            flags = build.op(
                "Flatten",
                build.op("Tile", build.reshape(flags, [0, 1, -1]), build.constant([1, heads[0], 1])),
                axis=2,
            )
        return build.reshape(flags, [0, *_along(axis, dims)[1:]])

    def _require_even(self, table: ir.Value, axis: int, user: ir.Node) -> None:
        """A runtime works this out once, as it loads a constant table."""
        build, dtype = self._build, self._trials[table].dtype
        table = build.cast(table, _FLOAT, dtype)
        later, earlier = (
            build.slice(table, axis, *(build.constant([end]) for end in ends))
            for ends in ((1, ENDLESS), (0, -1))
        )
        steps = build.op("Sub", later, earlier)
        errors = build.op("Abs", build.op("Sub", steps, self._reduced("ReduceMean", steps, (axis,))))
        largest = self._reduced("ReduceMax", build.op("Abs", table), (axis,))
        self._require(
            f"needs the table that {describe(user)} reads to rise evenly; inject it with the data loaded",
            build.op("Greater", errors, build.op("Mul", largest, build.constant(rounding(dtype), _FLOAT))),
        )

    def _reduced(self, op_type: str, value: ir.Value, axes: tuple[int, ...]) -> ir.Value:
        if self._trials.opset < 18:
            return self._build.op(op_type, value, axes=axes)
        return self._build.op(op_type, value, self._build.constant(axes))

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
        if value is interface.mask and length is self._few:
            shape = build.vector([build.batch, length])
            return build.op("Expand", build.constant(1, self._trials[value].dtype), shape)
        if value is interface.mask:
            return build.slice(value, 1, build.constant([0]), length)
        if value is not interface.positions:
            return value
        mask = interface.mask and self._input_at_length(interface.mask, length)
        return counted_positions(build, mask, length, self._trials)
