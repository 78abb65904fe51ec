"""Why a step cannot run fused, in the words that `plan()` shows."""

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from dlop import _torch_bridge
from dlop.nn._steps.stage import STANDARD_FILE
from dlop.torch import _private
from dlop.torch._runtime import HAS_NATIVE_AUTOGRAD

CAN_FUSE = HAS_NATIVE_AUTOGRAD and _private.CAN_FUSE
NO_NATIVE_AUTOGRAD = "dlop's native autograd does not work with this PyTorch, or is switched off"
DISPATCH_MODE = "a dispatch mode is active"
FUNCTION_MODE = "a torch function mode is active"
TRANSFORM = "a transform of torch.func is active"
TANGENT = "a tensor has a forward-mode tangent"

_DEVICES = ("cpu", "cuda") if STANDARD_FILE.with_name("ops_device2.so").exists() else ("cpu",)


def in_tensor(tensor: Any) -> str:
    """What shows without running the step. torch.compile traces this."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"a tensor is of the class {type(tensor).__name__}"
    if tensor.is_nested or tensor.layout != torch.strided:
        return "a tensor is nested or sparse"
    if tensor.device.type not in _DEVICES:
        return f"the standard ops have no kernels for the device {tensor.device.type}"
    return ""


def in_call(tensors: list[Any]) -> str:
    """Empty if the native code can take these tensors, on this thread as it is now."""
    if not CAN_FUSE:
        return NO_NATIVE_AUTOGRAD
    is_ordinary = _torch_bridge.are_ordinary(tensors) and (len(_DEVICES) > 1 or tensors[0].is_cpu)
    is_watched = _torch_bridge.is_watched()
    if is_ordinary and not is_watched and not has_torch_function(tensors):
        return ""

    if torch.compiler.is_compiling():
        return "PyTorch is exporting it"
    if _private.are_transforms_active():
        return TRANSFORM
    if not is_ordinary or has_torch_function(tensors):
        for why in filter(None, map(in_tensor, tensors)):
            return why
    if not is_ordinary:
        is_dual = any(forward_ad.unpack_dual(each).tangent is not None for each in tensors)  # type: ignore[no-untyped-call]
        return TANGENT if is_dual else "a tensor is batched, functional, lazily negated or otherwise special"
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return "torch.jit is tracing"
    if _private.has_function_mode():
        return FUNCTION_MODE
    return DISPATCH_MODE if is_watched else ""


def has_saved_tensors_hooks() -> bool:
    """Non-reentrant checkpointing works through them."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("a probe"):
            return False
    except RuntimeError:
        return True
