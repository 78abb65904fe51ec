"""`dlop.elementwise` and `dlop.rowwise`: ops from Python functions."""

import functools
from collections.abc import Callable
from typing import Any, overload

from dlop._core.errors import ArgumentError
from dlop._generated._elementwise_source import ElementwiseSource
from dlop._generated._function import Generated as Generated
from dlop._generated._function import definition_of
from dlop._generated._row_source import RowSource


def _elementwise(function: Callable[..., Any], vjp: Callable[..., Any] | None) -> Generated:
    definition = definition_of(function, "elementwise", "function")
    source = ElementwiseSource(definition, None if vjp is None else definition_of(vjp, "elementwise", "vjp"))
    return Generated(definition, source, by_element=True, own_vjp=source.own_vjp)


@overload
def elementwise(function: Callable[..., Any], /, *, vjp: Callable[..., Any] | None = None) -> Generated: ...
@overload
def elementwise(*, vjp: Callable[..., Any] | None = None) -> Callable[[Callable[..., Any]], Generated]: ...
def elementwise(
    function: Callable[..., Any] | None = None, /, *, vjp: Callable[..., Any] | None = None
) -> Generated | Callable[[Callable[..., Any]], Generated]:
    """Turn a function of scalars into an elementwise op, with its derivatives, for the CPU and CUDA.

    A parameter is an attribute if it has a default, is keyword-only, or is annotated `int` or `bool`. To
    supply your own derivative, pass a function as `vjp`. It takes the inputs, each output's gradient and the
    attributes, and returns each input's gradient.
    """
    return functools.partial(_elementwise, vjp=vjp) if function is None else _elementwise(function, vjp)


def rowwise(signature: str, /) -> Callable[[Callable[..., Any]], Generated]:
    """Make an op from NumPy code for one row, with its derivatives, for the CPU and CUDA.

    The function takes the signature's inputs and attributes. It sees one batch entry, so its inputs lack the
    dimensions of `...`. The result has the same members as an elementwise op.
    """
    if not isinstance(signature, str) or "\0" in signature:
        raise ArgumentError(
            f"rowwise: 'signature' must be a string, as in @dlop.rowwise(\"f(x: f32[..., D]) -> "
            f'(y: f32[..., D])"); got {signature!r}'
        )

    def decorate(function: Callable[..., Any]) -> Generated:
        definition = definition_of(function, "rowwise", "function")
        return Generated(definition, RowSource(definition, signature), by_element=False)

    return decorate
