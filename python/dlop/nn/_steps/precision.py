"""The precision that a step runs in."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch

from dlop.torch import _private
from dlop.torch._runtime import Error


class _State(threading.local):
    def __init__(self) -> None:
        # PyTorch 2.10's compiler would read a default on the class, whatever the thread had set.
        self.fp8 = False
        # Where the context was entered.
        self.in_function = self.in_backward = False


_state = _State()


@contextlib.contextmanager
def fp8(enabled: bool = True) -> Iterator[None]:
    """A context manager in which this thread's `Linear` calls, and their backwards, multiply in FP8.

    Inputs and weights are rounded to e4m3 and gradients to e5m2, each scaled by its largest magnitude. If
    `enabled` is false, FP8 is off inside the block.
    """
    before = _state.fp8, _state.in_function, _state.in_backward
    _state.fp8, _state.in_function, _state.in_backward = bool(enabled), *_place()
    try:
        yield
    finally:
        _state.fp8, _state.in_function, _state.in_backward = before


@_private.run_while_tracing
def _place() -> tuple[bool, bool]:
    return _private.is_in_function(), _private.is_in_backward()


def uses_fp8() -> bool:
    """Both runs of checkpointed code must agree, so only a context within that code applies to it."""
    if not _state.fp8:
        return False
    in_function, in_backward = _place()
    if in_backward and not _state.in_backward:
        return False
    if in_function and not _state.in_function:
        raise Error(
            "Linear: `with dlop.nn.fp8():` must be inside a checkpointed function, since the backward runs "
            "that function again outside the context"
        )
    return True


class Precision(NamedTuple):
    fp8: bool
    autocast: torch.dtype | None
    device: str


def precision_for(x: torch.Tensor, fp8: bool) -> Precision:
    device = "cuda" if x.is_cuda else "cpu"
    return Precision(
        fp8, torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None, device
    )
