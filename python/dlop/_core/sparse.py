"""Sparse tensors: dlop's own row-sparse class, and the CSR types of SciPy, CuPy and PyTorch."""

import importlib
import operator
import sys
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dlop._core import frameworks
from dlop._core.arrays import is_torch, private_copy
from dlop._core.devices import is_on_device
from dlop._core.errors import ArgumentError


@dataclass(frozen=True, eq=False)
class RowSparse:
    """A tensor of `shape` that stores only some rows. Row `indices[i]` is `values[i]`, and others are 0.

    `indices` is an int32 or int64 array, in any order. Repeated rows add up. Neither array is copied.
    """

    __module__ = "dlop"

    indices: Any
    values: Any
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "shape", tuple(map(operator.index, self.shape)))
        except TypeError:
            raise ArgumentError(f"RowSparse: 'shape' must be a tuple of ints; got {self.shape!r}") from None
        if not all(0 <= size <= 2**62 for size in self.shape):
            raise ArgumentError(f"RowSparse: 'shape' must have sizes from 0 to 2**62; got {self.shape}")
        for name, part in ("indices", self.indices), ("values", self.values):
            if not hasattr(part, "__dlpack__"):
                raise ArgumentError(f"RowSparse: '{name}' must be an array; got {type(part).__name__}")

    @property
    def dtype(self) -> Any:
        """The dtype of `values`."""
        return self.values.dtype

    @classmethod
    def from_torch(cls, tensor: Any) -> Self:
        """A view of a COO tensor with one sparse dimension, such as a sparse embedding's gradient."""
        if not (is_torch(tensor) and tensor.is_sparse and tensor.sparse_dim() == 1):
            raise ArgumentError(
                "RowSparse.from_torch: 'tensor' must be a sparse COO tensor with one sparse dimension"
            )
        if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise ArgumentError(
                "RowSparse.from_torch: 'tensor' requires grad, which would be lost; detach it"
            )
        return cls(tensor._indices()[0], tensor._values(), tensor.shape)

    def to_torch(self) -> Any:
        """A COO tensor that shares the values, and can be a parameter's `grad`."""
        return frameworks.module_of("torch").coo_tensor(self.indices, self.values, self.shape)


def _is_scipy(tensor: object) -> bool:
    scipy_sparse = sys.modules.get("scipy.sparse")
    return scipy_sparse is not None and scipy_sparse.issparse(tensor)


def _is_cupy(tensor: Any) -> bool:
    """CuPy's sparse matrices have SciPy's attributes, on a device."""
    return hasattr(tensor, "format") and is_on_device(getattr(tensor, "data", None))


def format_of(tensor: Any) -> str:
    """The format by the name that signatures use, or by its library's name if dlop lacks it."""
    if isinstance(tensor, RowSparse):
        return "row_sparse"
    if _is_scipy(tensor) or _is_cupy(tensor):
        return str(tensor.format)
    if is_torch(tensor) and tensor.layout != sys.modules["torch"].strided:
        return str(tensor.layout).removeprefix("torch.").removeprefix("sparse_")
    return "dense"


def split(tensor: Any) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    """The shape, and the values, indices and (for CSR) indptr, of an argument that is no dense array."""
    layout = format_of(tensor)
    if layout == "row_sparse":
        return tensor.shape, (tensor.values, tensor.indices)
    if layout == "dense":
        raise ArgumentError(f"must be an array; got {type(tensor).__name__}")
    if layout != "csr":
        remedy = "to_sparse_csr() or dlop.RowSparse.from_torch" if is_torch(tensor) else "tocsr()"
        raise ArgumentError(f"must be dense, CSR or row-sparse; got {layout}. Convert it with {remedy}")
    if is_torch(tensor):
        return tensor.shape, (tensor.values(), tensor.col_indices(), tensor.crow_indices())
    if _is_cupy(tensor):
        return tensor.shape, (tensor.data, tensor.indices, tensor.indptr)
    # SciPy lets the arrays run on past the last entry.
    stored = slice(max(tensor.indptr[-1], 0)) if len(tensor.indptr) else slice(None)
    return tensor.shape, (tensor.data[stored], tensor.indices[stored], tensor.indptr)


def join_csr(shape: tuple[int, ...], values: Any, indices: Any, indptr: Any, like: Any) -> Any:
    """A CSR matrix over these arrays, of the same class as `like` if that is SciPy's or CuPy's."""
    if is_torch(values):
        return sys.modules["torch"].sparse_csr_tensor(indptr, indices, values, shape, check_invariants=False)
    if _is_cupy(like):
        return type(like)((values, indices, indptr), shape=shape)
    if is_on_device(values):
        raise ArgumentError(
            "is a CSR matrix on a device, which needs PyTorch's inputs or a CSR one of CuPy's"
        )
    cls: Any = type(like) if _is_scipy(like) else importlib.import_module("scipy.sparse").csr_array
    # SciPy's constructor would narrow the indices, which copies them.
    matrix = cls(shape)
    matrix.data, matrix.indices, matrix.indptr = map(np.asarray, (values, indices, indptr))
    return matrix


def copy(tensor: Any) -> Any:
    """A copy of a dense or sparse tensor that shares no memory with it. Indices are not looked at."""
    if format_of(tensor) == "dense" and (hasattr(tensor, "__dlpack__") or isinstance(tensor, np.generic)):
        return private_copy(tensor)
    shape, parts = split(tensor)
    values, indices, *indptr = map(private_copy, parts)
    return (
        join_csr(shape, values, indices, indptr[0], tensor) if indptr else RowSparse(indices, values, shape)
    )
