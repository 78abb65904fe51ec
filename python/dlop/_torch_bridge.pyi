from collections.abc import Callable, Sequence
from typing import Any

def open(
    path: bytes,
    dtype_names: dict[str, str],
    make_exception: Callable[[int, bytes], Exception],
    helper_settings: Callable[[bool], tuple[bool, bool]],
    /,
) -> None: ...
def open_autograd(probe: tuple[Any, ...] | None, dtype: Callable[[str], object], /) -> bool: ...
def has_tangent(tensor: object, /) -> bool: ...

# The kernels with lower numbers have entry points of their own, and so can serve an operator directly.
NUM_ENTRIES: int

def add_kernel(
    handle: object,
    differentiate: Callable[..., Any],
    record: Callable[..., Any],
    bump_versions: Callable[..., Any],
    /,
) -> int: ...
def implement(namespace: str, name: str, number: int, with_autograd: bool, /) -> None: ...

# For an operator whose first argument is a kernel's number.
def implement_by_number(namespace: str, name: str, /) -> None: ...

# As in bridges/torch/constants.h. A constant has a key, which is 0 if it could not be entered.
def remember_constant(begin: int, size: int, frozen: object, /) -> int: ...
def forget_constant(key: int, /) -> None: ...
def find_constant(address: int, /) -> tuple[int, int] | None: ...  # its key and its version

IS_CONSTANT: object  # a capsule of bool (*)(const void* address), for the extension

# Whether a mode, a transform or a tracer is active on this thread; and whether a Pipeline takes the tensors.
def is_watched() -> bool: ...
def are_ordinary(tensors: list[Any], /) -> bool: ...

class Tape:
    """Each input's dtype, shape and whether its gradient is wanted; and the CUDA device."""

    def __init__(
        self, inputs: Sequence[tuple[str, Sequence[int], bool]], cuda_device: int | None, /
    ) -> None: ...
    @property
    def wanted(self) -> tuple[bool, ...]: ...
    @property
    def types(self) -> list[tuple[str, Sequence[int]]]: ...

class Pipeline:
    """Each stage comes with its mask of absent inputs. `written` counts the pipeline's inputs.

    It shares the plans and the kernels' state of `like`, which may differ from it only in attributes.
    """

    def __init__(
        self,
        stages: Sequence[tuple[object, int]],
        written: Sequence[int],
        fuse: bool,
        like: Pipeline | None,
        /,
    ) -> None: ...

    # Gives the outputs, the saved tensors, and a tape if any gradient is wanted. Without `wanted`, it goes by
    # `requires_grad`.
    def forward(
        self, inputs: list[Any], key: object, wanted: Sequence[bool] | None, /
    ) -> tuple[tuple[Any, ...], tuple[Any, ...], Tape | None]: ...

    # It empties `saved`, so that each tensor can be freed after its last use.
    def backward(
        self, tape: Tape, gradients: tuple[Any, ...], key: object, saved: list[Any], /
    ) -> tuple[Any, ...]: ...

    # The text, saved sources and serial number of DlopPlan, for a tape or for the latest step.
    def plan(self, tape: Tape | None, /) -> tuple[str, list[tuple[int, int]], int]: ...
