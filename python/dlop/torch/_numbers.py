"""Sees to an operator's numbers before PyTorch makes them plain, which it does before any kernel runs.

A tensor that is no plain number is refused, and a symbolic number goes to the operator that keeps it so.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from dlop.torch import _onnx, _private, _public, _schema
from dlop.torch._primitive import Primitive, is_changing
from dlop.torch._runtime import ArgumentError
from dlop.torch._tangents import is_dual

_PLAIN = frozenset((int, float, bool, str, type(None)))


def _fault(tensor: torch.Tensor, kind: str) -> str:
    """Why the tensor cannot stand for an "int", a "float" or a "bool". PyTorch would round it to one."""
    if tensor.requires_grad or is_dual(tensor):
        return (
            "must be a number; got a tensor that needs a gradient. An attribute gets no gradient: pass its "
            ".item(), or make it an input"
        )
    held = "bool" if tensor.dtype == torch.bool else "float" if tensor.is_floating_point() else "int"
    if tensor.numel() != 1 or tensor.is_complex() or (held != kind and (held, kind) != ("int", "float")):
        return f"must be one {kind}; got a {tensor.dtype} tensor of shape {list(tensor.shape)}"
    return ""


def number_in(tensor: torch.Tensor, kind: str) -> Any:
    """For a direct call, which puts the op and the attribute in front of the message."""
    if fault := _fault(tensor, kind):
        raise ArgumentError(fault)
    return tensor.item()


def check_number(op: str, name: str, kind: str, value: Any) -> None:
    if isinstance(value, torch.Tensor) and (fault := _fault(value, kind.removesuffix("[]"))):
        raise ArgumentError(f"{op}: '{name}' {fault}")


def _check(op: str, name: str, kind: str, value: Any, stays_symbolic: bool) -> None:
    if isinstance(value, torch.Tensor) and kind.endswith("[]"):
        raise ArgumentError(f"{op}: '{name}' must be a list; got Tensor")
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool) and not stays_symbolic:
            _onnx.check_fixed(op, name, item)
        else:
            check_number(op, name, kind, item)


class _Guard:
    def __init__(self, primitive: Primitive, operator: Any) -> None:
        self.primitive, self.operator = primitive, operator
        form = primitive.forms[0]
        self.names = [param["name"] for param in form["inputs"]] + [
            each["name"] for each in form["attributes"]
        ]
        first = len(form["inputs"])
        attributes = list(enumerate(form["attributes"], first))
        self.numbers = [
            (each["name"], each["type"], at)
            for at, each in attributes
            if not each["type"].startswith(("str", "dtype"))
        ]
        self.changing = {first + at: kind for at, kind in primitive.changing.items()}
        # For an optional attribute, None cannot stand for a default that the schema has no way to spell.
        self.unspelt = [
            (each["name"], at)
            for at, each in attributes
            if each["optional"] and each["default"] is not None and _schema.default_text(each) is None
        ]

    def stays_symbolic(self, at: int, value: Any) -> bool:
        if at not in self.changing or not is_changing(value):
            return False
        is_float = self.changing[at] == "float"
        items = value if isinstance(value, list | tuple) else (value,)
        # Any other kind of number is for PyTorch to convert, or to refuse.
        fits = is_float or all(isinstance(item, int | torch.SymInt) for item in items)
        return fits and not _private.may_be_overridden(self.operator)

    def call_symbolic(self, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
        rest = list(enumerate(self.names))[len(arguments) :]
        for name in named.keys() - {name for _, name in rest} - {"key"}:
            raise ArgumentError(f"{self.primitive.name}: '{name}' is not an argument, or is given twice")
        values = [*arguments, *(named.get(name, self.primitive.defaults[at]) for at, name in rest)]
        return _onnx.unless_exporting(_public.call, self.primitive, *values, key=named.get("key"))


@functools.cache
def _guarded(base: Any) -> type:
    call = base.__call__

    def guarded_call(self: Any, /, *arguments: Any, **named: Any) -> Any:
        guard, symbolic = self.dlop_guard, False
        for name, kind, at in guard.numbers:
            value = arguments[at] if at < len(arguments) else named.get(name)
            if type(value) not in _PLAIN:
                stays = guard.stays_symbolic(at, value)
                _check(guard.primitive.name, name, kind, value, stays)
                symbolic |= stays
        for name, at in guard.unspelt:
            if at >= len(arguments):
                named.setdefault(name, guard.primitive.defaults[at])
        return guard.call_symbolic(arguments, named) if symbolic else call(self, *arguments, **named)

    return type(base.__name__, (base,), {"__call__": guarded_call})


def guard(primitive: Primitive, operator: Any) -> None:
    """`operator` is the public OpOverload."""
    made = _Guard(primitive, operator)
    for subject in (operator, operator.overloadpacket) if made.numbers or made.unspelt else ():
        subject.dlop_guard = made
        subject.__class__ = _guarded(subject.__class__)
