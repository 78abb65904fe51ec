"""Autocast, by the rule in src/rules/dtypes.h."""

import functools
from typing import Any

import torch

from dlop._core import dtypes, rules
from dlop.torch import _constants
from dlop.torch._primitive import Primitive
from dlop.torch._runtime import without_autocast

_NAMES = {dtypes.to_torch(name): name for name in dtypes.LONG_NAMES}


@functools.lru_cache(1024)
def _targets(
    handle: object, form: int, given: tuple[Any, ...], lower: torch.dtype
) -> list[torch.dtype | None]:
    names = rules.autocast(handle, form, [_NAMES.get(dtype) for dtype in given], _NAMES[lower])
    return [None if name is None else dtypes.to_torch(name) for name in names]


def autocast(primitive: Primitive, device_type: str, *arguments: Any) -> Any:
    inputs, extras = primitive.split(primitive.completed(arguments))
    given = tuple(None if tensor is None else tensor.dtype for tensor in inputs)
    targets = _targets(
        primitive.handle, primitive.form_index(inputs), given, torch.get_autocast_dtype(device_type)
    )
    with without_autocast():
        inputs = [
            tensor if dtype is None else _constants.cast(tensor, dtype)
            for tensor, dtype in zip(inputs, targets, strict=True)
        ]
        with torch.DisableTorchFunction():
            return primitive.call_gathered(inputs, extras)
