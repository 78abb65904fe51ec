"""Inference on a framework's own symbolic sizes."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from dlop import _native

Size = Any  # an int, or a framework's symbolic size
Type = tuple[str, Sequence[Size]] | None  # a dtype's name and a shape; None for an absent tensor

_FIRST_SYMBOL = -(2**63)
# By DlopDimOp, from 1.
_OPERATIONS = ("+", "-", "*", "//", "%", "min", "max", "==", "!=", "<", "<=")
_FUNCTIONS: dict[str, Any] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod},
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, "min": min, "max": max},
}


class Algebra:
    """How a framework computes with its sizes. This one serves sizes that overload Python's operators."""

    checks_conditions = False

    def identify(self, size: Size) -> Hashable:
        """An int for a number, and otherwise something that is equal for equal symbols."""
        key: Hashable = size
        return key

    def combine(self, operation: str, a: Size, b: Size) -> Size:
        """`operation` is one of + - * // % min max == != < <=."""
        return _FUNCTIONS[operation](a, b)

    def data_dependent(self, bound: Size) -> Size:
        """A new size, from 0 to `bound`, that only the kernel knows."""
        raise NotImplementedError

    def require(self, condition: Size) -> None:
        """With `checks_conditions`, it gets each value that must not be 0. Otherwise the run checks them."""


class Changing(NamedTuple):
    """Stands for an attribute that is known only at run time, and whose role is not "fixed".

    If a size depends on it, `size` is a symbolic int, or a list with some.
    """

    size: Size | None = None


class Encoded(NamedTuple):
    """A call as the extension takes it, with DlopDims for sizes."""

    types: list[Type]
    num_symbols: int
    attributes: dict[str, Any]
    changing: int  # a bit for each such attribute


def encode(
    handle: object, types: Sequence[Type], attributes: Mapping[str, Any], algebra: Algebra
) -> tuple[Encoded, list[Size]]:
    """The call, and the size that each symbol stands for."""
    symbols: dict[Hashable, tuple[int, Size]] = {}

    def dim(size: Size) -> Any:
        if isinstance(size, list | tuple):
            return [dim(each) for each in size]
        if isinstance(key := algebra.identify(size), int):
            return key
        return symbols.setdefault(key, (_FIRST_SYMBOL + len(symbols), size))[0]

    encoded: list[Type] = [given and (given[0], dim(list(given[1]))) for given in types]
    values, changing = dict(attributes), 0
    if any(isinstance(value, Changing) for value in values.values()):
        for index, attribute in enumerate(_native.describe(handle)[0]["attributes"]):
            if isinstance(value := values.get(attribute["name"]), Changing):
                values[attribute["name"]] = None if value.size is None else dim(value.size)
                changing |= 1 << index
    return Encoded(encoded, len(symbols), values, changing), [size for _, size in symbols.values()]


def infer(
    handle: object, form: int, types: Sequence[Type], attributes: Mapping[str, Any], algebra: Algebra
) -> list[Type]:
    """Checks a call of the op with this handle, and gives its outputs' types. Both lists are by position."""
    call, symbols = encode(handle, types, attributes, algebra)
    outputs, nodes, conditions = _native.infer(handle, form, *call)
    conditions = conditions if algebra.checks_conditions else []
    numbered = list(enumerate(nodes, _FIRST_SYMBOL + len(symbols)))

    # A framework may be unable to compute a node that only a condition uses.
    needed = {*conditions, *(dim for output in outputs if output for dim in output[1])}
    for dim, (_, a, b) in reversed(numbered):
        needed.update((a, b) if dim in needed else ())

    sizes = dict(enumerate(symbols, _FIRST_SYMBOL))
    for dim, (code, a, b) in numbered:
        if dim in needed:
            left, right = sizes.get(a, a), sizes.get(b, b)
            sizes[dim] = (
                algebra.combine(_OPERATIONS[code - 1], left, right) if code else algebra.data_dependent(left)
            )
    for condition in conditions:
        algebra.require(sizes.get(condition, condition))
    return [output and (output[0], [sizes.get(dim, dim) for dim in output[1]]) for output in outputs]
