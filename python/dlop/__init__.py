"""Write a tensor operator once, compile it once, and run that binary everywhere."""

from typing import TYPE_CHECKING

from dlop import _frameworks as _frameworks
from dlop import _native, cuda, library, random
from dlop._core.constant import Constant
from dlop._core.errors import ArgumentError, Error, OutOfMemoryError
from dlop._core.infer import TensorType
from dlop._core.random import seed
from dlop._core.settings import set_num_threads
from dlop._core.sparse import RowSparse

if TYPE_CHECKING:
    from dlop import jax as jax
    from dlop import nn as nn
    from dlop import onnx as onnx
    from dlop import onnxruntime as onnxruntime
    from dlop import testing as testing
    from dlop import torch as torch
    from dlop._generated import elementwise, rowwise

__all__ = [
    "ArgumentError",
    "Constant",
    "Error",
    "OutOfMemoryError",
    "RowSparse",
    "TensorType",
    "cuda",
    "elementwise",
    "library",
    "random",
    "rowwise",
    "seed",
    "set_num_threads",
]
__version__ = _native.version()

# Each needs a framework or is seldom wanted, so it is imported when it is first used.
_LAZY_MODULES = ("jax", "nn", "onnx", "onnxruntime", "testing", "torch")

# Hidden from type checkers, which would take it to allow any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in ("elementwise", "rowwise"):  # they bring in the compiler driver
            return getattr(import_module(f"{__name__}._generated"), name)
        if name in _LAZY_MODULES:
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


del TYPE_CHECKING
