"""Tells the native bridge which memory never changes, so that ops pack it once in any kind of call."""

import weakref
from typing import Any, TypeVar

import torch

from dlop import _torch_bridge
from dlop._core import constant
from dlop._core.constant import Constant
from dlop.torch._runtime import HAS_NATIVE_AUTOGRAD, ArgumentError

Frozen = TypeVar("Frozen", torch.Tensor, torch.nn.Module)

# By a constant's key: what autocast has made of each view of it, and from which version.
_casts: dict[int, dict[object, tuple[int, Constant]]] = {}


def _forget(key: int) -> None:
    _casts.pop(key, None)
    _torch_bridge.forget_constant(key)


def _remember(owner: object, begin: int, size: int, frozen: torch.Tensor | None) -> None:
    if key := _torch_bridge.remember_constant(begin, size, frozen):
        weakref.finalize(owner, _forget, key).atexit = False


def _enter(value: Constant) -> None:
    _remember(value, *value._memory(), None)


def _freeze(tensor: torch.Tensor) -> None:
    tensor.requires_grad_(False)
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    # An inference tensor has no version that would show a write.
    if HAS_NATIVE_AUTOGRAD and is_plain and tensor.numel() and not (tensor.is_meta or tensor.is_inference()):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        _remember(tensor, tensor.data_ptr(), (last + 1) * tensor.element_size(), tensor.detach())


def freeze(subject: Frozen) -> Frozen:
    """Mark a tensor, or each parameter of a module, as a weight that does not change. Returns `subject`.

    It stops requiring grad, and ops pack it once, as they do a `dlop.Constant`. They pack it again after a
    write that increments its version counter, as `load_state_dict` does. They cannot see a write through
    `.data` or NumPy, so never make one. Freeze it after moving it to its device and dtype.
    """
    if not isinstance(subject, torch.Tensor | torch.nn.Module):
        raise ArgumentError(f"freeze: 'subject' must be a tensor or a module; got {type(subject).__name__}")
    for tensor in [subject] if isinstance(subject, torch.Tensor) else subject.parameters():
        if not tensor.is_leaf:
            raise ArgumentError(
                "freeze: 'subject' must be a leaf; got a result that autograd follows. Detach it"
            )
        _freeze(tensor)
    return subject


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.to(dtype)`. A constant's is made once, and is a constant too."""
    if tensor.dtype == dtype or tensor.requires_grad or (found := _find(tensor)) is None:
        return tensor.to(dtype)
    key, version = found
    casts, view = (
        _casts.setdefault(key, {}),
        (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, dtype),
    )
    if view not in casts or casts[view][0] != version:
        with torch.inference_mode(False):
            casts[view] = version, Constant(tensor.to(dtype))
    made: torch.Tensor = casts[view][1]._array
    return made


def _find(tensor: Any) -> tuple[int, int] | None:
    is_real = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
    try:
        return _torch_bridge.find_constant(tensor.data_ptr()) if is_real else None
    except RuntimeError:  # a sparse tensor, or a transform's, has no address
        return None


constant.observe(_enter)
