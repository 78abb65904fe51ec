"""Refuses, where an operator takes a number, what would lose its meaning as one.

That is a tensor that needs a gradient, or a dynamic size on its way to ONNX. PyTorch turns either into a
number before any kernel sees the call, so the operator's object checks.
"""

import functools
from typing import TYPE_CHECKING, Any

import torch

from dlop.torch import _onnx
from dlop.torch._differentiate import is_dual
from dlop.torch._runtime import ArgumentError

if TYPE_CHECKING:
    from dlop._native import Form

_PLAIN = frozenset((int, float, bool, str, type(None)))


def _check(op: str, name: str, value: Any) -> None:
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool):
            _onnx.check_fixed(op, name, item)
        elif isinstance(item, torch.Tensor) and (item.requires_grad or is_dual(item)):
            raise ArgumentError(
                f"{op}: '{name}' must be a number; got a tensor that needs a gradient. An attribute gets no "
                "gradient: pass its .item(), or make it an input"
            )


@functools.cache
def _checking(base: Any) -> type:
    call = base.__call__

    def checked_call(self: Any, /, *arguments: Any, **named: Any) -> Any:
        op, positions = self.dlop_numbers
        for name, at in positions:
            value = arguments[at] if at < len(arguments) else named.get(name)
            if type(value) not in _PLAIN:
                _check(op, name, value)
        return call(self, *arguments, **named)

    return type(base.__name__, (base,), {"__call__": checked_call})


def guard(operator: Any, form: "Form") -> None:
    """`operator` is an OpOverload."""
    attributes = enumerate(form["attributes"], len(form["inputs"]))
    positions = [
        (each["name"], at) for at, each in attributes if not each["type"].startswith(("str", "dtype"))
    ]
    for subject in (operator, operator.overloadpacket) if positions else ():
        subject.dlop_numbers = form["name"], positions
        subject.__class__ = _checking(subject.__class__)
