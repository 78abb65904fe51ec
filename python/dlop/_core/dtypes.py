"""dlop's dtype names, and the dtypes of NumPy and PyTorch that they stand for."""

import sys
from typing import Any

import numpy as np

from dlop._core.errors import ArgumentError

# NumPy, ml_dtypes and PyTorch agree on the long names.
LONG_NAMES = {
    "bool": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"c{bits}": f"complex{bits}" for bits in (64, 128)},
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
}
_SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()} | {short: short for short in LONG_NAMES}


def name_of(dtype: object) -> str:
    """dlop's name for a dtype given by either name, or as NumPy, PyTorch or JAX has it."""
    name = str(np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype).removeprefix("torch.")
    if name not in _SHORT_NAMES:
        raise ArgumentError(f"must have one of the dtypes {', '.join(LONG_NAMES)}; got {name}")
    return _SHORT_NAMES[name]


def to_numpy(name: str) -> np.dtype[Any]:
    long = LONG_NAMES[name]
    if hasattr(np, long):
        return np.dtype(long)
    try:
        import ml_dtypes
    except ImportError:
        raise ArgumentError(f"is {name}, which NumPy has only with the package ml_dtypes") from None
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, long))
    return dtype


def to_torch(name: str) -> Any:
    return getattr(sys.modules["torch"], LONG_NAMES[name])
