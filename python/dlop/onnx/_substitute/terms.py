"""Scalars, axes and computed shapes. The search does not see them: each is part of the nodes that use it."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from dlop._core.dtypes import to_numpy
from dlop._substitute.graph import Sizes, Value, Varying
from dlop.onnx._operators import Array, Operator, Operators, stored_tensor
from dlop.onnx._substitute.behaviour import names

_MOST_INTEGERS = 16
_LARGEST_DIVISOR = 4
# These follow one formula at every size. The others may change their ways at a size that no trial has.
_STEADY = names("""
    Add Cast CastLike Concat ConstantOfShape Div Exp Gather Identity Log Mul Neg Pow Reciprocal ReduceProd
    Reshape Slice Split Sqrt Squeeze Sub Unsqueeze Where
""")
_STEPPED = names("""
    Abs And Ceil Clip Equal Floor Greater GreaterOrEqual Less LessOrEqual Max Min Mod Not Or Round
""")
READERS = ("Shape", "Size")


@dataclass(eq=False)
class Term:
    """Terms that are made in the same way from the same sizes are one object."""

    compute: Callable[[Sizes], Array]
    example: Array
    """Its value in the first example."""
    symbols: tuple[str, ...] = ()
    """Those on which it depends."""
    is_stepped: bool = False
    dims: Sequence[int | Varying] | None = None
    """If it is a tensor's shape."""
    _last: tuple[Sizes, Array] | None = field(default=None, repr=False)

    def at(self, sizes: Sizes) -> Array:
        if self._last is None or self._last[0] != sizes:
            self._last = dict(sizes), self.compute(sizes)
        return self._last[1]


def find_terms(graph: ir.Graph) -> set[ir.Value]:
    """The small tensors that follow from constants and sizes alone."""
    found = {
        value for value in graph.initializers.values() if not value.is_graph_input() and _is_small(value)
    }
    for node in graph:
        if node.domain:
            continue
        if node.op_type == "Constant":
            is_term = _is_small(node.outputs[0])
        elif node.op_type == "ConstantOfShape":  # The tracer makes one for each `expand`.
            shape = (source := node.inputs[0]) and source.producer()
            is_term = bool(shape and shape.op_type == "Shape" and shape.inputs[0] in found)
        else:
            read = filter(None, node.inputs[:1] if node.op_type == "CastLike" else node.inputs)
            is_term = node.op_type in READERS or (
                node.op_type in _STEADY | _STEPPED and found.issuperset(read)
            )
        if is_term:
            found.update(node.outputs)
    return found


def _is_small(value: ir.Value) -> bool:
    tensor = stored_tensor(value)
    if tensor is None or tensor.dtype.numpy().kind not in "biuf":
        return False
    size = math.prod(tensor.shape.numpy())
    return size == 1 or (tensor.dtype.is_integer() and len(tensor.shape) == 1 and size <= _MOST_INTEGERS)


class Terms:
    """Made on demand, since most are read only by nodes that no op can replace."""

    def __init__(
        self, members: set[ir.Value], values: dict[ir.Value, Value], operators: Operators, sizes: Sizes
    ) -> None:
        self._members, self._values, self._operators, self._sizes = members, values, operators, sizes
        self._of: dict[ir.Value, Term] = {}
        self._made: dict[Hashable, Term] = {}

    def __contains__(self, value: object) -> bool:
        return value in self._members

    def __getitem__(self, wanted: ir.Value) -> Term:
        """Raises `KeyError` for the size of a tensor that the survey has not seen."""
        stack = [wanted]
        while stack:
            node = stack[-1].producer()
            if missing := [v for v in (node.inputs if node else ()) if v and v in self and v not in self._of]:
                stack += missing
            elif (value := stack.pop()) not in self._of:
                self._of[value] = self._make(value, node)
        return self._of[wanted]

    def _make(self, value: ir.Value, node: ir.Node | None) -> Term:
        if node is None or node.op_type == "Constant":
            tensor = stored_tensor(value)
            assert tensor is not None
            return self._constant(np.array(tensor.numpy()))
        source = node.inputs[0]
        assert source is not None
        if node.op_type in READERS:
            dims = self._of[source].example.shape if source in self else self._values[source].shape
            dims = dims[node.attributes.get_int("start") : node.attributes.get_int("end")]
            shape = self._reading(dims, (len(dims),))
            return shape if node.op_type == "Shape" else self._applied("Size", _product, [shape])
        inputs = [(self._of.get(each) or self._empty(each)) if each else None for each in node.inputs]
        return self._computed(node, node.outputs.index(value), inputs)

    def _empty(self, like: ir.Value) -> Term:
        """CastLike reads only the dtype."""
        return self._constant(np.zeros(0, to_numpy(self._values[like].dtype)))

    def _constant(self, array: Array) -> Term:
        key = array.dtype, array.shape, array.tobytes()
        return self._made.setdefault(key, Term(lambda _: array, array))

    def _reading(self, dims: Sequence[int | Varying], shape: tuple[int, ...]) -> Term:
        def compute(sizes: Sizes) -> Array:
            return np.array(Value("i64", tuple(dims)).shape_at(sizes), np.int64).reshape(shape)

        if (key := (tuple(dims), shape)) not in self._made:
            symbols = tuple(name for dim in dims if isinstance(dim, Varying) for name in dim.symbols)
            self._made[key] = Term(compute, compute(self._sizes), symbols, dims=dims)
        return self._made[key]

    def _computed(self, node: ir.Node, place: int, inputs: list[Term | None]) -> Term:
        operator: Operator = self._operators.of(node)
        first, *others = terms = [each for each in inputs if each]
        are_fixed = not any(each.symbols for each in others)
        if node.op_type in ("Gather", "Slice") and first.dims and first.example.ndim == 1 and are_fixed:
            # Some of a tensor's sizes, which may be fixed though others vary.
            if (key := ("picked", operator, *inputs)) not in self._made:
                places = [np.arange(len(first.dims)), *(each and each.example for each in inputs[1:])]
                picked = operator.execute(places)[0]  # type: ignore[arg-type]
                self._made[key] = self._reading([first.dims[at] for at in picked.ravel()], picked.shape)
            return self._made[key]
        if node.op_type == "Equal" and are_fixed and (others[0].example < 0).all() and _is_shape(first):
            # The tracer looks for -1 in the target of each `expand`.
            return self._constant(first.example == others[0].example)
        term = self._applied((operator, place), lambda arrays: operator.execute(arrays)[place], inputs)
        term.is_stepped |= bool(term.symbols) and _steps(node, terms, term)
        return term

    def _applied(
        self, how: Hashable, function: Callable[[list[Array | None]], Array], inputs: Sequence[Term | None]
    ) -> Term:
        if (key := (how, *inputs)) not in self._made:
            terms = [each for each in inputs if each]
            self._made[key] = Term(
                lambda sizes: function([each and each.at(sizes) for each in inputs]),  # type: ignore[misc]
                function([each and each.example for each in inputs]),  # type: ignore[misc]
                tuple(dict.fromkeys(name for each in terms for name in each.symbols)),
                any(each.is_stepped for each in terms),
            )
        return self._made[key]


def _product(arrays: list[Array | None]) -> Array:
    return np.array(np.prod(arrays), np.int64)  # type: ignore[arg-type]


def _is_shape(term: Term) -> bool:
    return (
        term.example.ndim == 1
        and term.example.dtype == np.int64
        and term.example.size > 1
        and not term.is_stepped
    )


def _steps(node: ir.Node, inputs: list[Term], output: Term) -> bool:
    """A half is no step in this sense: the trials have both odd and even sizes."""
    is_whole = output.example.dtype.kind != "f"
    if node.op_type == "Div" and is_whole:
        return bool(inputs[1].symbols) or bool((abs(inputs[1].example) > _LARGEST_DIVISOR).any())
    if node.op_type in ("Cast", "CastLike"):
        return output.example.dtype.kind == "b" or (is_whole and inputs[0].example.dtype.kind == "f")
    if node.op_type in ("Gather", "Slice", "Split"):
        return any(each.symbols for each in inputs[1:])
    return node.op_type not in _STEADY
