"""The operator that users call, for an op whose primitive takes or gives more than they should see."""

from collections.abc import Sequence
from typing import Any

import torch

from dlop._core import rules
from dlop.torch._primitive import Primitive
from dlop.torch._runtime import ArgumentError

KEY_BOUND = 2**62  # of a key's seed and offset


def with_defaults(primitive: Primitive, arguments: Sequence[Any]) -> list[Any]:
    form = primitive.forms[0]
    values = primitive.completed(arguments)
    required = [not param["optional"] for param in form["inputs"]] + [True] * len(form["attributes"])
    for at, param in enumerate((*form["inputs"], *form["attributes"])):
        values[at] = primitive.defaults[at] if values[at] is None else values[at]
        if values[at] is None and required[at]:
            raise ArgumentError(f"{primitive.name}: '{param['name']}' is required")
    return values


def call(primitive: Primitive, *arguments: Any, key: Sequence[int] | None = None) -> Any:
    """PyTorch traces and differentiates through this.

    A key comes from an ordinary random operator, so seeding, checkpointing, vmap's `randomness` and CUDA
    graphs all treat the op as they treat PyTorch's own.
    """
    inputs, extras = primitive.split(with_defaults(primitive, arguments))
    params = primitive.forms[0]["outputs"]
    if primitive.is_random:
        device = next((tensor.device for tensor in inputs if tensor is not None), "cpu")
        if key is None:
            extras += [torch.randint(KEY_BOUND, (2,), device=device), 0]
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
        dispensable = (
            1 << index for index, param in enumerate(params) if param["saved"] and param["optional"]
        )
        extras.append(0 if torch.is_grad_enabled() else signed(sum(dispensable)))
    return rules.returned(primitive.places(inputs)[1].shown(primitive.call(inputs, extras)))


def signed(word: int) -> int:
    """64 bits as a schema's int."""
    return word - 2**64 if word >= 2**63 else word
