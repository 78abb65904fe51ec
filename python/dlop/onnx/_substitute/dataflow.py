"""Describes an ONNX graph to the search."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from dlop._substitute.graph import Edge, Graph, Kind, Node, Sizes, Value, Varying, Window
from dlop.onnx._operators import Operator, OperatorError, Operators
from dlop.onnx._substitute import behaviour
from dlop.onnx._substitute.running import draws
from dlop.onnx._substitute.survey import Survey
from dlop.onnx._substitute.terms import Term, Terms

SHAPED = ("ConstantOfShape", "Expand", "Reshape")
"""Their last input only spells out the shape of their output."""
_ENDLESS = 2**31 - 1
_NO_MEANING = ("allowzero", "keepdims", "noop_with_empty_axes", "saturate", "stash_type", "to", "round_mode")


class Step(NamedTuple):
    """The source of a node that the search may replace."""

    node: ir.Node
    operator: Operator
    operands: list[Value | Term | None]
    attributes: behaviour.Attributes


class Dataflow:
    def __init__(self, model: ir.Model, survey: Survey) -> None:
        self._values, self._opset = survey.values, model.opset_imports[""]
        self.sizes: Sizes = dict(survey.sizes.items())
        self._operators = Operators(model.opset_imports)
        self.terms = Terms(survey.terms, self._values, self._operators, self.sizes)
        for source, value in self._values.items():
            in_subgraph = any(node.graph is not model.graph for node in source.consumers())
            value.is_output = source.is_graph_output() or in_subgraph
        shown = (
            node
            for node in model.graph
            if node.op_type != "Constant" and survey.terms.isdisjoint(node.outputs)
        )
        self.graph = Graph([self._described(node) for node in shown], survey.sizes)

    def _described(self, node: ir.Node) -> Node:
        where = node.name or str(node.outputs[0].name)
        if step := self._step(node):
            outputs = [self._values[value] for value in node.outputs if _is_used(value) or value.index() == 0]
            return _replaceable(step, outputs, where)
        inputs, outputs = (
            [self._values[v] for v in side if v in self._values] for side in (node.inputs, node.outputs)
        )
        return Node(node.op_type, Kind.OPAQUE, inputs, outputs, where=where)

    def _step(self, node: ir.Node) -> Step | None:
        if node.domain or node.op_type not in behaviour.KNOWN or draws(node):
            return None
        if node.op_type != "Split" and any(map(_is_used, node.outputs[1:])):
            return None
        taken = node.inputs[:1] if node.op_type in ("CastLike", "Dropout") else node.inputs
        try:
            operands = [
                value and (self.terms[value] if value in self.terms else self._values[value])
                for value in taken
            ]
            outputs = [
                self._values[value] for value in node.outputs[: None if node.op_type == "Split" else 1]
            ]
        except (KeyError, OperatorError):
            return None
        step = Step(node, self._operators.of(node), operands, behaviour.attributes_of(node, self._opset))  # type: ignore[arg-type]
        return None if _has_unknown_steps(step, outputs[0]) or self._cuts_later(step) else step

    def _cuts_later(self, step: Step) -> bool:
        """Whether a Slice has a bound that the first example does not reach, as `x[:, :4096]` has."""
        if step.node.op_type != "Slice" or not isinstance(source := step.operands[0], Value):
            return False
        return any(
            isinstance(dim := source.shape[axis], Varying) and dim.at(self.sizes) < abs(bound) < _ENDLESS
            for start, end, axis, _ in _ranges(step)
            for bound in (start, end)
        )


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _has_unknown_steps(step: Step, output: Value) -> bool:
    """Whether it changes its ways at sizes or values that the search could not be told."""
    op_type, operands = step.node.op_type, step.operands
    terms = [each for each in operands if isinstance(each, Term)]
    if any(term.is_stepped for term in terms):
        return True
    if op_type in behaviour.COMPARISONS:
        return any(term.symbols or term.example.size != 1 for term in terms)
    if op_type in ("Cast", "CastLike"):
        return (
            isinstance(operands[0], Value)
            and not output.is_float
            and operands[0].dtype not in ("bool", output.dtype, "i32")
        )
    if op_type in SHAPED:
        return not isinstance(operands[-1], Term)
    if op_type in ("Pad", "Slice", "Split", "Squeeze", "Tile", "Trilu", "Unsqueeze") or op_type.startswith(
        "Reduce"
    ):
        return any(isinstance(each, Value) for each in operands[1:])
    if op_type == "Range":
        return len(terms) < len(operands)
    return op_type == "Div" and not output.is_float


def _replaceable(step: Step, outputs: list[Value], where: str) -> Node:
    op_type, operands = step.node.op_type, step.operands
    inputs = [each for each in operands if isinstance(each, Value)]
    terms = [each for each in operands if isinstance(each, Term)]
    converts = op_type in ("Cast", "CastLike") and any(
        each.is_float != outputs[0].is_float for each in inputs
    )
    picks = op_type == "Gather" and isinstance(operands[1], Term)
    spelled = [dim for dim in outputs[0].shape if isinstance(dim, Varying)] if op_type in SHAPED else []
    read = terms[:-1] if op_type in SHAPED else terms
    symbols = [term.symbols for term in read] + [dim.symbols for dim in spelled]
    ranges = _ranges(step) if op_type == "Slice" and inputs else []
    return Node(
        op_type,
        Kind.MOVE if picks or (op_type in behaviour.MOVES and not converts) else Kind.COMPUTE,
        inputs,
        outputs,
        key=(
            step.operator,
            *(each if each in read else each is None for each in operands),
            *(value.source.index() for value in outputs),
        ),
        where=where,
        numbers=list(_numbers(step, read)),
        edges=list(_edges(step)),
        bounds=list(_bounds(step, ranges)),
        symbols=list(dict.fromkeys(name for some in symbols for name in some)),
        window=_window(step, ranges),
        totals=op_type in behaviour.LOSSES and step.attributes["reduction"] != "none",
        source=step,
    )


def _numbers(step: Step, terms: list[Term]) -> Iterator[Any]:
    found = [value for name, value in step.attributes.items() if name not in _NO_MEANING]
    for term in terms:
        if not term.symbols:
            items = tuple(map(behaviour.as_meant, term.example.ravel()))
            found += [items] if term.example.ndim == 1 and term.example.dtype.kind == "i" else items
    for value in found:
        yield value
        if isinstance(value, tuple) and len(value) == 1:
            yield value[0]


def _edges(step: Step) -> Iterator[Edge]:
    op_type, first = step.node.op_type, step.operands[0]
    if op_type in behaviour.THRESHOLDS and isinstance(first, Value):
        yield from (Edge(first, number) for number in behaviour.THRESHOLDS[op_type](step.attributes))
    elif op_type in behaviour.COMPARISONS:
        for pair in itertools.combinations(filter(None, step.operands), 2):
            value, other = sorted(pair, key=lambda each: isinstance(each, Term))
            if isinstance(value, Value):
                threshold = (
                    other if isinstance(other, Value) else behaviour.as_meant(other.example.ravel()[0])
                )
                yield Edge(value, threshold, is_equality=op_type == "Equal")
    elif (
        op_type in behaviour.LOSSES
        and "ignore_index" in step.attributes
        and isinstance(step.operands[1], Value)
    ):
        yield Edge(step.operands[1], step.attributes["ignore_index"], is_equality=True)


def _ranges(step: Step) -> list[tuple[int, ...]]:
    """A Slice's start, end, axis and stride, for each axis that it cuts, in the first example."""
    given = [
        each.example.tolist() if isinstance(each, Term) else None for each in (*step.operands[1:], None, None)
    ]
    starts, ends, axes, strides = given[:4]
    assert starts is not None and ends is not None
    return list(zip(starts, ends, axes or range(len(starts)), strides or [1] * len(starts), strict=True))


def _bounds(step: Step, ranges: list[tuple[int, ...]]) -> Iterator[int]:
    source, op_type = step.operands[0], step.node.op_type
    if not isinstance(source, Value):
        return
    if op_type in ("Slice", "Split"):
        yield 1  # With any bound, the search keeps the sizes that a node cuts as they are.
    for start, end, axis, stride in ranges:
        if isinstance(source.shape[axis], Varying):
            yield from (abs(each) for each in (start, end, stride) if 1 < abs(each) < _ENDLESS)
    if op_type == "Trilu":
        yield from (abs(int(each.example.item())) for each in step.operands[1:] if isinstance(each, Term))


def _window(step: Step, ranges: list[tuple[int, ...]]) -> Window | None:
    source = step.operands[0]
    if len(ranges) != 1 or not isinstance(source, Value):
        return None
    ((start, end, axis, stride),), rank = ranges, len(source.shape)
    if (
        stride != 1
        or axis % rank == rank - 1
        or any(isinstance(t, Term) and t.symbols for t in step.operands)
    ):
        return None
    return Window(axis % rank, start or None, end if end < _ENDLESS else None)
