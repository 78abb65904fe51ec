"""Introduces the native bridge to the PyTorch that is loaded."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from dlop import _torch_bridge
from dlop._core import dtypes, errors
from dlop.torch import _private

_INVALID_ARGUMENT, _OUT_OF_MEMORY = 2, 4


class Error(errors.Error, RuntimeError):
    """Code written for PyTorch's own operators catches RuntimeError."""


class ArgumentError(errors.ArgumentError, Error):
    pass


class OutOfMemoryError(errors.OutOfMemoryError, Error):
    pass


def refuse_leaf(op: str, name: str, written: torch.Tensor) -> None:
    """For a call that autograd records."""
    if _private.is_leaf_or_its_view(written):
        raise ArgumentError(
            f"{op}: '{name}' is written, so it cannot be a leaf that requires grad; "
            "use torch.no_grad(), as an optimiser does"
        )


def _make_exception(status: int, message: bytes) -> Exception:
    kind = {_INVALID_ARGUMENT: ArgumentError, _OUT_OF_MEMORY: OutOfMemoryError}.get(status, Error)
    return kind(message.decode(errors="replace"))


def _helper_settings(convolution: bool) -> tuple[bool, bool]:
    """Whether gemm or conv on a GPU may use TF32, and whether it must be deterministic."""
    backend: Any = torch.backends.cudnn.conv if convolution else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    deterministic = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
    return backend.fp32_precision in ("tf32", "bf16"), deterministic


def _excluding(*names: str) -> Callable[[], AbstractContextManager[None]]:
    return functools.partial(torch.ExcludeDispatchKeyGuard, _private.key_set(*names))  # type: ignore[attr-defined]


_AUTOGRAD = "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"
without_autocast = _excluding("AutocastCPU", "AutocastCUDA")
below_autograd = _excluding(*_AUTOGRAD)
below_version_counters = _excluding(*_AUTOGRAD, "ADInplaceOrView")

_torch_bridge.open(os.fsencode(_private.LIBRARY), dtypes.LONG_NAMES, _make_exception, _helper_settings)
HAS_NATIVE_AUTOGRAD = _torch_bridge.open_autograd(_private.native_probe(), dtypes.to_torch)
