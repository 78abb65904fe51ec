"""The number of threads that ops use."""

import operator
from typing import SupportsIndex

from dlop import _native
from dlop._errors import ArgumentError

_MAX_THREADS = 4096


def set_num_threads(n: int) -> None:
    """Let each call use at most `n` threads. 0, the default, follows OpenMP's setting."""
    if not isinstance(n, SupportsIndex) or not 0 <= operator.index(n) <= _MAX_THREADS:
        raise ArgumentError(f"set_num_threads: 'n' must be an int from 0 to {_MAX_THREADS}; got {n!r}")
    _native.set_num_threads(operator.index(n))
