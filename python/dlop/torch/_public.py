"""The operator that users call, for an op whose primitive takes or gives more than they should see."""

from collections.abc import Sequence
from typing import Any

import torch

from dlop._core import rules
from dlop.torch._primitive import MaybeTensor, Primitive, signed
from dlop.torch._runtime import ArgumentError
from dlop.torch._tangents import is_dual

KEY_BOUND = 2**62  # of a key's seed and offset


def with_defaults(primitive: Primitive, arguments: Sequence[Any]) -> list[Any]:
    form = primitive.forms[0]
    values = primitive.completed(arguments)
    for at, param in enumerate((*form["inputs"], *form["attributes"])):
        if values[at] is None and not param["optional"]:
            values[at] = primitive.defaults[at]
            if values[at] is None:
                raise ArgumentError(f"{primitive.name}: '{param['name']}' is required")
    return values


def _is_wrapped(tensor: MaybeTensor) -> bool:
    return tensor is not None and torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def _wanted(primitive: Primitive, inputs: Sequence[Any]) -> int:
    """A mask of the input params whose gradients may be needed."""
    if any(map(_is_wrapped, inputs)) or any(map(is_dual, inputs)):
        return 2**64 - 1  # a transform hides which tensors need them
    if not torch.is_grad_enabled():
        return 0
    pairs = zip(primitive.places(inputs)[0].indices, inputs, strict=True)
    # The last bit keeps outputs that are for no one gradient: an export may be trained later.
    return sum({1 << 63, *(1 << index for index, each in pairs if each is not None and each.requires_grad)})


def call(primitive: Primitive, *arguments: Any, key: Sequence[int] | None = None) -> Any:
    """PyTorch traces and differentiates through this.

    A key comes from an ordinary random operator, so seeding, checkpointing, vmap's `randomness` and CUDA
    graphs all treat the op as they treat PyTorch's own.
    """
    inputs, extras = primitive.split(with_defaults(primitive, arguments))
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
        wanted = _wanted(primitive, inputs)
        extras.append(signed(rules.needless_outputs(primitive.handle, primitive.form_index(inputs), wanted)))
    outputs = primitive.call(inputs, extras)
    return rules.returned(primitive.places(inputs, outputs)[1].shown(outputs))
