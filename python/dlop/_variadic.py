"""Which tensors of a call belong to which param, when the last param may be variadic."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dlop._native import Param


def spread(params: Sequence["Param"], count: int) -> list["Param"]:
    """The param of each of `count` tensors."""
    return [params[min(position, len(params) - 1)] for position in range(count)]


def positions(params: Sequence["Param"], index: int, count: int) -> range:
    """Where the tensors of param `index` lie among `count`."""
    return range(index, count if params[index]["variadic"] else index + 1)
