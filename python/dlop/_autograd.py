"""Calls whose arguments PyTorch is differentiating."""

import sys
from collections.abc import Callable
from typing import Any

from dlop._errors import ArgumentError
from dlop._op import Op


def call_tracked(op: Op, argument: str) -> Callable[..., Any]:
    """What to call in place of `op`, with the same arguments, when autograd is following `argument`.

    The extension sends every such call here before it has run anything.
    """
    raise ArgumentError(
        f"{op.__name__}: '{argument}' requires grad or is a forward-mode dual, and this call would lose its "
        "derivative; detach it, or use torch.no_grad() and the op's vjp"
    )


def is_dual(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return (
        tensor.layout == torch.strided and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    )
