"""What the core asks of PyTorch in a direct call. The extension calls these by name."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from dlop._core import dtypes
from dlop._core.errors import ArgumentError
from dlop._core.op import Op
from dlop._torch_bridge import IS_CONSTANT as IS_CONSTANT
from dlop.torch import _direct
from dlop.torch._numbers import number_in as number_in
from dlop.torch._private import LIBRARY as LIBRARY
from dlop.torch._private import may_be_watched as may_be_watched
from dlop.torch._private import native_probe as native_probe
from dlop.torch._public import KEY_BOUND
from dlop.torch._registry import _public_operator
from dlop.torch._tangents import is_dual

_DLPACK_CPU = 1


def route(op: Op) -> Callable[..., Any]:
    """What to call in place of `op`, with the same arguments. torch.compile traces this."""
    return functools.partial(_direct.call, op._address, op.__name__)


def plain_operator(op: Op) -> Any:
    """The operator, if it returns just what a direct call does."""
    has_rows = any(param["format"] == "row_sparse" for form in op._forms for param in form["outputs"])
    return None if has_rows else _public_operator(op).default


class _Scratch(threading.local):
    @functools.cached_property
    def key(self) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(2, dtype=torch.int64, device="cpu")


_scratch = _Scratch()


def next_key() -> list[int]:
    """The seed and offset that the operator would draw on the CPU, with no new tensor."""
    return _scratch.key.random_(KEY_BOUND).tolist()


def profiled(op: Op, run: Callable[[], Any]) -> Any:
    """Under the name that the op's operator has."""
    with torch.profiler.record_function(op.__qualname__.replace(".", "::")):
        return run()


def is_tracked(tensor: torch.Tensor) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or is_dual(tensor)


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided


def storage_of(tensor: torch.Tensor) -> tuple[Any, int]:
    """The index of the first element, and the size in bytes."""
    return tensor.storage_offset(), tensor.untyped_storage().nbytes()


def bump_version(tensor: torch.Tensor) -> None:
    torch.autograd.graph.increment_version(tensor)


def empty(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, device_type: int, device_id: int
) -> torch.Tensor:
    device = torch.device("cpu") if device_type == _DLPACK_CPU else torch.device(device_id)
    try:
        return torch.empty_strided(shape, strides, dtype=dtypes.to_torch(dtype), device=device)
    except RuntimeError as error:
        raise MemoryError(str(error)) from error


def alias(base: torch.Tensor, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
    """A view that shares its base's version counter, so that autograd sees a write to either."""
    wanted = dtypes.to_torch(dtype)
    if base.dtype == wanted and base.shape == shape:
        return base[...]
    return (base if base.dtype == wanted else base.view(-1).view(wanted)).view(shape)


def coo_tensor(indices: Any, values: Any, shape: tuple[int, ...]) -> torch.Tensor:
    indices, values = torch.as_tensor(indices), torch.as_tensor(values)
    try:
        return torch.sparse_coo_tensor(indices[None], values, shape, check_invariants=True)
    except RuntimeError as error:
        raise ArgumentError(f"RowSparse.to_torch: {error}") from error
