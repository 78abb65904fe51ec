"""The operator that users call, for an op whose primitive takes or gives more than they should see."""

from collections.abc import Sequence
from typing import Any

import torch

from dlop._core import dtypes
from dlop._variadic import spread
from dlop.torch._primitive import Primitive
from dlop.torch._runtime import ArgumentError


def _with_defaults(primitive: Primitive, arguments: Sequence[Any]) -> list[Any]:
    form = primitive.forms[0]
    given = iter(arguments)
    values = []
    for param in form["inputs"]:
        values.append(next(given, None))
        if values[-1] is None and not param["optional"]:
            raise ArgumentError(f"{primitive.name}: '{param['name']}' is required")
    for attribute in form["attributes"]:
        value, default = next(given, None), attribute["default"]
        if value is None and default is None:
            raise ArgumentError(f"{primitive.name}: '{attribute['name']}' is required")
        if value is None:
            value = dtypes.to_torch(str(default)) if attribute["type"] == "dtype" else default
        values.append(value)
    return values


def call(primitive: Primitive, *arguments: Any, key: Sequence[int] | None = None) -> Any:
    """PyTorch traces and differentiates through this.

    A key comes from an ordinary random operator, so seeding, checkpointing, vmap's `randomness` and CUDA
    graphs all treat the op as they treat PyTorch's own.
    """
    inputs, extras = primitive.split(_with_defaults(primitive, arguments))
    params = primitive.forms[0]["outputs"]
    if primitive.is_random:
        device = next((tensor.device for tensor in inputs if tensor is not None), "cpu")
        if key is None:
            extras += [torch.randint(2**62, (2,), device=device), 0]
        elif len(key) != 3 or key[1] % 4 != 0:
            raise ArgumentError(
                f"{primitive.name}: 'key' must be a seed, an offset that is a multiple of 4, and the first "
                f"element's index; got {list(key)}"
            )
        else:
            # Filled on the device, since a CUDA graph cannot capture a copy from ordinary memory.
            words = [torch.full((), word, dtype=torch.int64, device=device) for word in key[:2]]
            extras += [torch.stack(words), key[2]]
    if primitive.takes_unwanted:
        dispensable = [param["saved"] and param["optional"] for param in params]
        extras.append(0 if torch.is_grad_enabled() else bit_mask(dispensable))
    outputs = primitive.call(inputs, extras)

    pairs = list(zip(outputs, spread(params, len(outputs)), strict=True))
    visible: list[Any] = [output for output, param in pairs if not param["saved"] and not param["variadic"]]
    if params and params[-1]["variadic"] and not params[-1]["saved"]:
        visible.append(outputs[len(params) - 1 :])
    return tuple(visible) if len(visible) > 1 else visible[0] if visible else None


def bit_mask(flags: Sequence[bool]) -> int:
    """As a schema's signed int."""
    return sum(flag << bit if bit < 63 else -flag << bit for bit, flag in enumerate(flags))
