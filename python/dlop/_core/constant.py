"""Tensors that never change."""

import weakref
from collections.abc import Callable
from typing import Any

from dlop import _native
from dlop._core import sparse
from dlop._core.errors import blamed


class Constant(_native.Constant):
    """An immutable copy of a dense or sparse tensor, which you pass to ops in place of the tensor.

    Nothing can change the copy, so `gemm`, `conv` or a stateful op packs it only once, and keeps the result
    until the Constant is freed. Sparse indices are validated only once, by the constructor.
    """

    __module__ = "dlop"

    def __init__(self, array: Any) -> None:
        try:
            private = array.copy() if isinstance(array, Constant) else sparse.copy(array)
        except Exception as error:
            raise blamed(error, "Constant", "array") from error
        super().__init__(private)
        self._array = private
        _alive.add(self)
        for observer in _observers:
            observer(self)

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's sizes."""
        return tuple(self._array.shape)

    @property
    def dtype(self) -> Any:
        """The dtype, as an object of the original tensor's library, such as a `torch.dtype`."""
        return self._array.dtype

    def copy(self) -> Any:
        """Return the values, in a new tensor of the same type as the original."""
        return sparse.copy(self._array)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.copy(),)

    def __repr__(self) -> str:
        return f"dlop.Constant(shape={self.shape}, dtype={self.dtype})"


_alive: weakref.WeakSet[Constant] = weakref.WeakSet()
_observers: list[Callable[[Constant], None]] = []


def observe(observer: Callable[[Constant], None]) -> None:
    """Lets a bridge learn of every Constant: those that exist, and each new one."""
    _observers.append(observer)
    for each in list(_alive):
        observer(each)
