"""Shapes and dtypes without data, with strings as symbolic sizes."""

import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dlop._core import dtypes, rules, shapes, sparse
from dlop._core.constant import Constant
from dlop._core.errors import ArgumentError, blamed

if TYPE_CHECKING:
    from dlop._native import Form

_MAX_SIZE = 2**62


class TensorType(NamedTuple):
    """A tensor without its data.

    `dtype` is a name such as `"f32"`, or an array library's dtype. Each size in `shape` is an int, or a
    string that names a symbol. `format` is `"dense"`, `"csr"` or `"row_sparse"`.
    """

    dtype: Any
    shape: tuple[int | str, ...]
    format: str = "dense"


TensorType.__module__ = "dlop"


def _size(size: Any) -> int | str:
    if isinstance(size, str):
        return size if size.isidentifier() else _Expression(size)
    if not 0 <= operator.index(size) <= _MAX_SIZE:
        raise ArgumentError(f"must have sizes from 0 to 2**62; got {size}")
    return operator.index(size)


def type_of(value: Any) -> TensorType:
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
            types += [None if each is None else type_of(each) for each in values]
        except Exception as error:
            raise blamed(error, form["name"], param["name"]) from error
    return types


class _Expression(str):
    """One that needs parentheses as an operand."""


class _Spelling(shapes.Algebra):
    """Sizes as Python expressions, and as `?n` if only the kernel knows them."""

    def __init__(self) -> None:
        self._unknowns = 0

    def combine(self, operation: str, a: int | str, b: int | str) -> str:
        if operation.isalpha():
            return f"{operation}({a}, {b})"
        left, right = (f"({size})" if isinstance(size, _Expression) else size for size in (a, b))
        return _Expression(f"{left} {operation} {right}")

    def data_dependent(self, bound: int | str) -> str:
        self._unknowns += 1
        return f"?{self._unknowns - 1}"


class Call(NamedTuple):
    """A checked call: the index of its form, and the types of its tensors by position."""

    form: int
    inputs: list[TensorType | None]
    outputs: list[TensorType | None]


def infer(handle: object, forms: Sequence["Form"], arguments: Mapping[str, Any]) -> Any:
    form, inputs, outputs = checked_call(handle, forms, arguments)
    return rules.returned(rules.places(handle, form, len(inputs), len(outputs))[1].shown(outputs))


def checked_call(handle: object, forms: Sequence["Form"], arguments: Mapping[str, Any]) -> Call:
    params = forms[0]["inputs"]
    rules.check_lengths(
        forms[0]["name"], params, [arguments.get(p["name"]) or () if p["variadic"] else None for p in params]
    )
    inputs = _spread_inputs(forms[0], arguments)
    formats = [given and given.format for given in inputs]
    if (form := rules.form_index(handle, formats)) is None:
        given = ", ".join(filter(None, formats))
        raise ArgumentError(f"{forms[0]['name']}: no form of the op takes inputs in the formats {given}")
    outputs = shapes.infer(handle, form, [given and given[:2] for given in inputs], arguments, _Spelling())
    _, places = rules.places(handle, form, len(inputs), len(outputs))
    types = [
        output and TensorType(output[0], tuple(map(_plain, output[1])), param["format"])
        for output, param in zip(outputs, places.params, strict=True)
    ]
    return Call(form, inputs, types)


def _plain(size: int | str) -> int | str:
    return size if isinstance(size, int) else str(size)
