"""Autocast, with a policy read from the signature."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from dlop._core import dtypes
from dlop._variadic import spread
from dlop.torch._primitive import Primitive

if TYPE_CHECKING:
    from dlop._native import Param

# As in PyTorch, f64 is never cast.
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def _target(group: Sequence[tuple[torch.Tensor, "Param"]], lower: torch.dtype) -> torch.dtype | None:
    """The dtype for inputs that must share one."""
    found = {tensor.dtype for tensor, _ in group}
    if not found.issubset(_CASTABLE):
        return None
    for tensor, param in group:
        if param["mut"]:
            return tensor.dtype
    # Matrices of two shapes mean a product, a convolution or attention, which autocast runs in low precision.
    matrices = {
        param["type"].rstrip("?+") for _, param in group if param["rank"] >= 2 and param["format"] == "dense"
    }
    widest = found.pop() if len(found) == 1 else torch.float32
    choices = [lower] * (len(matrices) >= 2) + [widest, torch.float32, lower]
    return next((dtype for dtype in choices if dtypes.name_of(dtype) in group[0][1]["dtypes"]), None)


def autocast(primitive: Primitive, device_type: str, *arguments: Any) -> Any:
    inputs, extras = primitive.split(primitive.completed(arguments))
    params = spread(primitive.form(inputs)["inputs"], len(inputs))
    groups: dict[object, list[int]] = {}
    for at, (tensor, param) in enumerate(zip(inputs, params, strict=True)):
        if tensor is not None:
            variable = param["type_variable"]
            groups.setdefault(param["name"] if variable is None else variable, []).append(at)
    with torch._C._DisableAutocast():
        for group in groups.values():
            dtype = _target([(inputs[at], params[at]) for at in group], torch.get_autocast_dtype(device_type))
            for at in group:
                if dtype is not None and not params[at]["mut"]:
                    inputs[at] = inputs[at].to(dtype)
        with torch._C.DisableTorchFunction():
            return primitive.result(primitive.call(inputs, extras))
