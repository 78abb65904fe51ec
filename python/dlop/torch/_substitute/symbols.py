"""The symbolic numbers of a traced graph."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from dlop._substitute.graph import Sizes, Varying

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class Unknown(Exception):
    """A node has something that no trial could stand in for, such as a size that depends on the data."""


class Symbols:
    """A symbol that is a size of an input varies. Any other, such as a float that the model holds, is read as
    the number that it is now. A region that relies on that must then `fix` it.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.sizes: dict[str, int] = {}
        self._varying: dict[str, Any] = {}
        self._others: dict[str, Any] = {}
        self._known: dict[Any, Any] = {}
        examples = [node.meta.get("example_value") for node in graph.nodes]
        given = (node.meta.get("example_value") for node in graph.find_nodes(op="placeholder"))
        shapes: Iterator[Any] = (
            each.shape for each in given if isinstance(each, torch.Tensor) and not each.is_nested
        )
        in_sizes = {
            str(symbol)
            for shape in shapes
            for size in shape
            if not isinstance(size, int)
            for symbol in size.node.expr.free_symbols
        }
        sizes = [
            size
            for each in examples
            if isinstance(each, torch.Tensor) and not each.is_nested
            for size in each.shape
        ]
        for number in examples + sizes:
            if isinstance(number, SYMBOLIC) and number.node.expr.is_Symbol and number.node.hint is not None:
                name = str(number.node.expr)
                if isinstance(number, torch.SymInt) and name in in_sizes:
                    self.sizes[name], self._varying[name] = int(number.node.hint), number
                else:
                    self._others[name] = number

    def read(self, number: Any) -> tuple[Any, set[str], list[int]]:
        """A plain number or a Varying; the symbols that it takes as fixed; and the ints in its formula."""
        if not isinstance(number, SYMBOLIC):
            return number, set(), []
        expression = number.node.expr
        if expression not in self._known:
            self._known[expression] = self._read(expression, type(number.node.hint))
        found: tuple[Any, set[str], list[int]] = self._known[expression]
        return found

    def _read(self, expression: Any, kind: type) -> tuple[Any, set[str], list[int]]:
        import sympy  # type: ignore[import-untyped]

        symbols = {str(each): each for each in expression.free_symbols}
        if not symbols.keys() <= self.sizes.keys() | self._others.keys() or kind is type(None):
            raise Unknown
        kind = kind if kind in (bool, float) else int
        fixed = symbols.keys() & self._others.keys()
        names = tuple(sorted(symbols.keys() - fixed))
        formula = sympy.sympify(
            expression.xreplace(
                {symbols[name]: sympy.sympify(self._others[name].node.hint) for name in fixed}
            )
        )
        if not names:
            return kind(formula), fixed, []
        if formula.is_Symbol:
            return Varying.symbol(names[0]), fixed, []

        @functools.cache
        def evaluate(*values: int) -> Any:
            return kind(
                formula.xreplace({symbols[n]: sympy.Integer(v) for n, v in zip(names, values, strict=True)})
            )

        def at(sizes: Sizes) -> Any:
            return evaluate(*(sizes[name] for name in names))

        is_smooth = formula.is_polynomial()
        return (
            Varying(str(formula), names, at),
            fixed,
            [] if is_smooth else [abs(int(n)) for n in formula.atoms(sympy.Number) if n.is_finite],
        )

    def fix(self, names: set[str]) -> None:
        """Makes Dynamo trace again if one of these changes."""
        for name in names:
            number = self._others[name]
            type(number.node.hint)(number)

    def keep_even(self, names: frozenset[str]) -> None:
        """Makes Dynamo trace again if one of these sizes is odd."""
        for name in names:
            bool(self._varying[name] % 2 == 0)
