"""Shapes and dtypes without data, with strings as symbolic sizes."""

import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dlop import _native
from dlop._core import dtypes, sparse
from dlop._core.constant import Constant
from dlop._core.errors import ArgumentError, blamed

if TYPE_CHECKING:
    from dlop._native import Form

_FIRST_SYMBOL = -(2**63)
_MAX_SIZE = 2**62
# By DlopDimOp, from 1.
_OPERATORS = ("+", "-", "*", "//", "%", "min", "max", "==", "!=", "<", "<=")


class TensorType(NamedTuple):
    """A tensor without its data. Each size is an int, or a string that names a symbol."""

    dtype: Any
    shape: tuple[int | str, ...]
    format: str = "dense"


TensorType.__module__ = "dlop"


def _size(size: Any) -> int | str:
    if isinstance(size, str):
        return size
    if not 0 <= operator.index(size) <= _MAX_SIZE:
        raise ArgumentError(f"must have sizes from 0 to 2**62; got {size}")
    return operator.index(size)


def _type_of(value: Any) -> TensorType:
    if isinstance(value, Constant):
        value = value._array
    if isinstance(value, tuple):
        given = TensorType(*value)
    elif hasattr(value, "shape"):
        given = TensorType(value.dtype, value.shape, sparse.format_of(value))
    else:
        raise ArgumentError(f"must be an array or a (dtype, shape) pair; got {type(value).__name__}")
    if isinstance(given.shape, str):
        raise ArgumentError(f"must have a tuple of sizes as its shape; got {given.shape!r}")
    return TensorType(dtypes.name_of(given.dtype), tuple(map(_size, given.shape)), given.format)


def _spread_inputs(form: "Form", arguments: Mapping[str, Any]) -> list[TensorType | None]:
    types: list[TensorType | None] = []
    for param in form["inputs"]:
        value = arguments.get(param["name"])
        try:
            values = list(value or ()) if param["variadic"] else [value]
            types += [None if each is None else _type_of(each) for each in values]
        except Exception as error:
            raise blamed(error, form["name"], param["name"]) from error
    return types


def _choose_form(forms: Sequence["Form"], inputs: Sequence[TensorType | None]) -> int:
    for index, form in enumerate(forms):
        pairs = zip(inputs, form["inputs"], strict=False)
        if all(given is None or given.format == param["format"] for given, param in pairs):
            return index
    formats = ", ".join(given.format for given in inputs if given is not None)
    raise ArgumentError(f"{forms[0]['name']}: no form of the op takes inputs in the formats {formats}")


def _spell(symbols: Sequence[str], nodes: Sequence[tuple[int, int, int]]) -> dict[int, str]:
    """Each symbolic dimension as a Python expression, or as `?n` if only the kernel knows it."""
    texts = {_FIRST_SYMBOL + number: symbol for number, symbol in enumerate(symbols)}
    atoms = {dim for dim, text in texts.items() if text.isidentifier()}
    unknowns = 0

    def operand(dim: int) -> str:
        return str(dim) if dim not in texts else texts[dim] if dim in atoms else f"({texts[dim]})"

    for dim, (op, a, b) in enumerate(nodes, _FIRST_SYMBOL + len(symbols)):
        if op == 0:
            texts[dim] = f"?{unknowns}"
            unknowns += 1
            atoms.add(dim)
        elif (name := _OPERATORS[op - 1]).isalpha():
            texts[dim] = f"{name}({texts.get(a, a)}, {texts.get(b, b)})"
            atoms.add(dim)
        else:
            texts[dim] = f"{operand(a)} {name} {operand(b)}"
    return texts


def infer(handle: object, forms: Sequence["Form"], arguments: Mapping[str, Any]) -> Any:
    inputs = _spread_inputs(forms[0], arguments)
    index = _choose_form(forms, inputs)
    symbols: dict[str, int] = {}

    def encode(size: int | str) -> int:
        return _FIRST_SYMBOL + symbols.setdefault(size, len(symbols)) if isinstance(size, str) else size

    shapes = [given and (given.dtype, [encode(size) for size in given.shape]) for given in inputs]
    outputs, nodes, _ = _native.infer(handle, index, shapes, len(symbols), dict(arguments))
    texts = _spell(list(symbols), nodes)

    results: list[Any] = []
    for position, param in enumerate(forms[index]["outputs"]):
        types = [
            output and TensorType(output[0], tuple(texts.get(dim, dim) for dim in output[1]), param["format"])
            for output in outputs[position : None if param["variadic"] else position + 1]
        ]
        if not param["saved"]:
            results.append(types if param["variadic"] else types[0])
    return tuple(results) if len(results) > 1 else results[0] if results else None
