"""Introduces the native bridge to the PyTorch that is loaded."""

import os

import torch

from dlop import _torch_bridge
from dlop._core import dtypes, errors

_INVALID_ARGUMENT, _OUT_OF_MEMORY = 2, 4


class Error(errors.Error, RuntimeError):
    """Code written for PyTorch's own operators catches RuntimeError."""


class ArgumentError(errors.ArgumentError, Error):
    pass


class OutOfMemoryError(errors.OutOfMemoryError, Error):
    pass


def _make_exception(status: int, message: bytes) -> Exception:
    kind = {_INVALID_ARGUMENT: ArgumentError, _OUT_OF_MEMORY: OutOfMemoryError}.get(status, Error)
    return kind(message.decode(errors="replace"))


def _helper_settings(convolution: bool) -> tuple[bool, bool]:
    """Whether gemm or conv on a GPU may use TF32, and whether it must be deterministic."""
    precision = torch._C._get_fp32_precision_getter("cuda", "conv" if convolution else "matmul")
    deterministic = torch.are_deterministic_algorithms_enabled() or torch._C._get_cudnn_deterministic()
    return precision in ("tf32", "bf16"), deterministic


def _plain_keys(device: str) -> int:
    """The dispatch keys of an ordinary dense tensor."""
    names = (device, "ADInplaceOrView", f"Autograd{device}", f"Autocast{device}")
    first, *others = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    for keys in others:
        first |= keys
    return first.raw_repr()


def _open() -> bool:
    _torch_bridge.open(os.fsencode(torch._C.__file__), dtypes.LONG_NAMES, _make_exception, _helper_settings)
    # The first use may be inside any mode or transform.
    with (
        torch.inference_mode(False),
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
    ):
        sample = torch.empty(0, device="cpu")
    keys = _plain_keys("CPU"), _plain_keys("CUDA")
    as_expected = torch._C._dispatch_keys(sample).raw_repr() == keys[0]
    return as_expected and _torch_bridge.open_autograd(sample, keys, dtypes.to_torch)


HAS_NATIVE_AUTOGRAD = _open()
