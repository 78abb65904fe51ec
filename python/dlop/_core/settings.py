"""The settings of the context in which Python's calls run."""

import operator
from typing import SupportsIndex

from dlop import _native
from dlop._core.errors import ArgumentError

_MAX_THREADS = 4096
_ALLOW_TF32, _DETERMINISTIC, _TRACE = 1, 2, 3  # DLOP_SETTING_*


def set_num_threads(n: int) -> None:
    """Let each call use at most `n` threads. 0, the default, follows OpenMP's setting."""
    if not isinstance(n, SupportsIndex) or not 0 <= operator.index(n) <= _MAX_THREADS:
        raise ArgumentError(f"set_num_threads: 'n' must be an int from 0 to {_MAX_THREADS}; got {n!r}")
    _native.set_num_threads(operator.index(n))


def _switch(function: str, setting: int, enabled: bool) -> None:
    if not isinstance(enabled, bool):
        raise ArgumentError(f"{function}: 'enabled' must be True or False; got {enabled!r}")
    _native.set_switch(setting, enabled)


def set_tf32(enabled: bool) -> None:
    """Let `gemm` and `conv` round f32 operands to TF32, which keeps 10 bits of the mantissa."""
    _switch("set_tf32", _ALLOW_TF32, enabled)


def set_deterministic(enabled: bool) -> None:
    """Make `conv` use only deterministic algorithms. The other helpers are always deterministic."""
    _switch("set_deterministic", _DETERMINISTIC, enabled)


def set_nvtx(enabled: bool) -> None:
    """Mark each call as an NVTX range with the op's name, for a profiler to show."""
    _switch("set_nvtx", _TRACE, enabled)
