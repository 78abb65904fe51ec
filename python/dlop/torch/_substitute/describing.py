"""What one known FX node computes, in a form that runs on any tensors and sizes."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from dlop._substitute.graph import Edge, Kind, Node, Value, Varying, Window
from dlop.torch._substitute import operations
from dlop.torch._substitute.symbols import SYMBOLIC, Symbols, Unknown


@dataclass(frozen=True)
class Input:
    """Stands for one of a node's inputs among its arguments."""

    at: int


@dataclass(frozen=True)
class ResultShape:
    """Stands for the last `rank` sizes of a node's result, or for all."""

    rank: int | None = None


@dataclass
class Spelling:
    """A call, among whose arguments are the two above and Varyings."""

    node: fx.Node = field(repr=False)
    function: Callable[..., Any] | str  # a str names a method
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    fixed: set[str] = field(repr=False)  # the symbols that it takes to be constant


def _itself(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, slice):
        argument = argument.start, argument.stop, argument.step
    if isinstance(argument, list | tuple):
        for each in argument:
            yield from _leaves(each)
    else:
        yield argument


def _window(index: Any, rank: int) -> Window | None:
    parts = list(index) if isinstance(index, tuple) else [index]
    if Ellipsis in parts:
        at = parts.index(Ellipsis)
        parts[at : at + 1] = [slice(None)] * (rank - len(parts) + 1)
    cuts = [(axis, each) for axis, each in enumerate(parts) if each != slice(None)]
    if len(cuts) != 1 or not isinstance(cut := cuts[0][1], slice) or cut.step not in (None, 1):
        return None
    is_plain = all(isinstance(each, int | None) for each in (cut.start, cut.stop))
    return Window(cuts[0][0], cut.start, cut.stop) if is_plain and cuts[0][0] < rank - 1 else None


def _is_inert(name: str, arguments: Mapping[int | str, Any]) -> bool:
    """Whether it draws no random numbers, and does not round to whole ones."""
    if name in operations.DROPOUTS:
        return arguments.get(1, arguments.get("p")) == 0 or arguments.get(2, arguments.get("train")) is False
    if name == "scaled_dot_product_attention":
        return bool(arguments.get(4, arguments.get("dropout_p", 0)) == 0)
    return arguments.get("rounding_mode") is None and not arguments.get("sparse")


class Describer:
    def __init__(self, values: Mapping[fx.Node, Value], symbols: Symbols) -> None:
        self._values, self._symbols = values, symbols

    def _plain(self, argument: Any, node: Node, fixed: set[str]) -> Any:
        """An argument with its FX nodes replaced. `node` gains what they name."""

        def number(example: Any) -> Any:
            if isinstance(example, torch.Size | list | tuple):
                return tuple(map(number, example))
            if not isinstance(example, (int, float, *SYMBOLIC)):
                raise Unknown
            found, names, bounds = self._symbols.read(example)
            fixed.update(names)
            node.bounds = [*node.bounds, *bounds]
            node.symbols = [*node.symbols, *getattr(found, "symbols", ())]
            return found

        def replace(each: fx.Node) -> Any:
            if each not in self._values:
                return number(each.meta.get("example_value"))
            if self._values[each] not in node.inputs:
                node.inputs.append(self._values[each])
            return Input(node.inputs.index(self._values[each]))

        return fx.map_arg(argument, replace)

    def _call(self, source: fx.Node, name: str, result: Value) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """The node's own call, or one that does the same with no size or dtype among its arguments."""
        arguments = operations.arguments_of(source)
        first = arguments.get(0)
        if name in operations.FILLS:
            given = arguments.get("fill_value", arguments.get(2 if name == "new_full" else 1))
            return torch.full, (ResultShape(), 0 if "zeros" in name else 1 if "ones" in name else given), {}
        if name in operations.COPIES | operations.DROPOUTS | operations.RESHAPES | operations.EXPANDS:
            given = self._values.get(first) if isinstance(first, fx.Node) else None
            if given is None or given.device != result.device:
                raise Unknown
            is_widened = name in operations.COPIES and result.is_float
            if given.dtype != result.dtype and not is_widened:  # it would round, or read the bits anew
                raise Unknown
            if name in operations.RESHAPES | operations.EXPANDS:
                return "reshape" if name in operations.RESHAPES else "expand", (first, ResultShape()), {}
            return "detach" if name == "detach" else _itself, (first,), {}
        args, kwargs = source.args, dict(source.kwargs)
        if name in operations.NORMS:
            shape = self._plain(
                arguments.get(1, arguments.get("normalized_shape")), Node("", Kind.OPAQUE, [], []), set()
            )
            stand_in: Any = ResultShape(len(shape) if isinstance(shape, list | tuple) else 1)
            if len(args) > 1:
                args = (args[0], stand_in, *args[2:])
            else:
                kwargs["normalized_shape"] = stand_in
        return source.target, args, kwargs

    def _edges(self, name: str, arguments: Mapping[int | str, Any], node: Node) -> list[Edge]:
        def operand(argument: Any) -> Any:
            return node.inputs[argument.at] if isinstance(argument, Input) else argument

        first, second = (
            operand(arguments.get(at, arguments.get(key))) for at, key in enumerate(("input", "other"))
        )
        if name in operations.MAXIMA and not isinstance(second, Value):
            return []
        if name in operations.COMPARISONS:
            first, thresholds = (first, [second]) if isinstance(first, Value) else (second, [first])
        elif name == "softplus":
            beta, threshold = (
                arguments.get(1, arguments.get("beta", 1)),
                arguments.get(2, arguments.get("threshold", 20)),
            )
            thresholds = [threshold / beta if isinstance(beta, int | float) and beta else Unknown]
        else:
            thresholds = [
                operand(arguments.get(each[0], arguments.get(each[1]))) if isinstance(each, tuple) else each
                for each in operations.THRESHOLDS.get(name, ())
            ]
        thresholds = [each for each in thresholds if each is not None and each not in (math.inf, -math.inf)]
        if thresholds and not (
            isinstance(first, Value) and all(isinstance(each, Value | int | float) for each in thresholds)
        ):
            raise Unknown
        return [Edge(first, each, name in operations.EQUALITIES) for each in thresholds]

    def describe(self, source: fx.Node, outputs: list[Value]) -> Node:
        """Raises Unknown if the node must stay."""
        name, fixed = operations.name_of(source), set[str]()
        is_moved = name not in operations.SMOOTH | operations.COMPARISONS | operations.THRESHOLDS.keys()
        node = Node(name, Kind.MOVE if is_moved else Kind.COMPUTE, [], outputs)
        given = self._plain(operations.arguments_of(source), Node(name, Kind.OPAQUE, [], []), fixed)
        if not _is_inert(name, given):
            raise Unknown
        function, args, kwargs = self._call(source, name, outputs[0])
        args, kwargs = self._plain((args, kwargs), node, fixed)
        for value in outputs:
            for size in value.source[0].meta["example_value"].shape if value.source else ():
                fixed.update(self._symbols.read(size)[1])
        node.source = Spelling(source, function, args, kwargs, fixed)
        node.key = repr(node.source)

        is_own = function is source.target
        arguments = (
            self._plain(operations.arguments_of(source), node, fixed) if is_own else dict(enumerate(args))
        )
        if name in operations.NORMS:
            arguments = {key: each for key, each in arguments.items() if key not in (1, "normalized_shape")}
        leaves = list(_leaves(list(arguments.values())))
        numbers: list[Any] = [each for each in leaves if isinstance(each, int | float | str)]
        lists = [tuple(each) for each in arguments.values() if isinstance(each, list | tuple)]
        numbers += [each for each in lists if all(isinstance(item, int) for item in each)]
        if name == "scaled_dot_product_attention" and isinstance(depth := node.inputs[0].shape[-1], int):
            numbers.append(depth**-0.5)
        if name in operations.CUTS or not any(value.is_float for value in node.inputs):
            node.bounds = [*node.bounds, *(each for each in leaves if type(each) is int)]
        if function is operator.getitem and not any(
            isinstance(each, Input | Varying) for each in _leaves(args[1])
        ):
            node.window = _window(args[1], len(node.inputs[0].shape))
        if (
            node.kind is Kind.COMPUTE
            or name in operations.FILLS
            or name in ("tensor", "scalar_tensor", "pad")
        ):
            node.numbers = [*numbers, *operations.IMPLIED.get(name, ())]
        node.edges = self._edges(name, arguments, node)
        node.totals = name in operations.LOSSES and not outputs[0].shape
        return node
