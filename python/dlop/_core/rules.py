"""What follows from an op's signature, as src/rules answers it. A bridge only translates the answers.

A call's tensors are counted by position: in the signature's order, with lists spread out and None for an
absent tensor. `handle` is an op's, and `form` an index into its forms.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from dlop import _native
from dlop._core.errors import ArgumentError
from dlop._core.shapes import Algebra, Type, encode
from dlop._native import Wiring as Wiring
from dlop._native import autocast as autocast
from dlop._native import form_index as form_index
from dlop._native import is_elementwise as is_elementwise
from dlop._native import keeps_order as keeps_order
from dlop._native import needless_outputs as needless_outputs
from dlop._native import output_orders as output_orders
from dlop._native import plain_attributes as plain_attributes

if TYPE_CHECKING:
    from dlop._native import Param

# The roles of src/rules/axes.h. Any other is the dimension along which a tensor is sliced.
WHOLE, SUMMED, ONCE = -1, -2, -3


@dataclass(frozen=True)
class Places:
    """Where the tensors of a call's inputs, or of its outputs, lie."""

    declared: Sequence["Param"]
    ranges: Sequence[range]  # the positions of each declared param

    @functools.cached_property
    def indices(self) -> list[int]:
        """For each position, the index of its param."""
        return [index for index, own in enumerate(self.ranges) for _ in own]

    @functools.cached_property
    def params(self) -> list["Param"]:
        """For each position, its param."""
        return [self.declared[index] for index in self.indices]

    def gather(self, tensors: Sequence[Any]) -> list[Any]:
        """One value for each declared param: its tensor, or its list."""
        return [
            list(tensors[own.start : own.stop]) if param["variadic"] else tensors[own.start]
            for param, own in zip(self.declared, self.ranges, strict=True)
        ]

    def shown(self, tensors: Sequence[Any]) -> list[Any]:
        """As `gather`, without the saved outputs, which users do not see."""
        pairs = zip(self.declared, self.gather(tensors), strict=True)
        return [value for param, value in pairs if not param["saved"]]


@functools.lru_cache(4096)
def places(
    handle: object, form: int, num_inputs: int, num_outputs: int | None = None
) -> tuple[Places, Places]:
    """Those of the inputs, and those of the outputs. `num_outputs` is needed only if they are counted."""
    described = _native.describe(handle)[form]
    inputs, outputs = (
        [range(*bounds) for bounds in side] for side in _native.places(handle, num_inputs, num_outputs)
    )
    return Places(described["inputs"], inputs), Places(described["outputs"], outputs)


def spread(params: Sequence["Param"], values: Iterable[Any]) -> list[Any]:
    """The reverse of `Places.gather`. It ignores values past the last param."""
    tensors: list[Any] = []
    for param, value in zip(params, values, strict=False):
        tensors += value if param["variadic"] else [value]
    return tensors


def check_lengths(op: str, params: Sequence["Param"], values: Iterable[Any]) -> None:
    """Refuses lists of inputs that differ in length. Once they are spread, nothing could tell."""
    lists = [
        (param["name"], len(value)) for param, value in zip(params, values, strict=False) if param["variadic"]
    ]
    for name, length in lists:
        if length != lists[0][1]:
            raise ArgumentError(
                f"{op}: '{name}' must have {lists[0][1]} arrays, as '{lists[0][0]}' has; got {length}"
            )


def returned(values: Sequence[Any]) -> Any:
    """Results as a function returns them: None, one alone, or a tuple."""
    return tuple(values) if len(values) > 1 else values[0] if values else None


class Axis(NamedTuple):
    """A dimension along which a call may shard, and each tensor's role on it."""

    name: str  # "..." for a dimension of the batch
    inputs: list[int]
    outputs: list[int]


class Axes(NamedTuple):
    """As in src/rules/axes.h."""

    batch_rank: int
    depths: list[int]  # how many dimensions each input has in `...`; -1 if it is absent or has no `...`
    shards: list[Axis]
    folds: bool  # whether one call can serve the mapped dimension, put before `...`


def axes(
    handle: object,
    form: int,
    types: Sequence[Type],
    attributes: Mapping[str, Any],
    algebra: Algebra,
    mapped: Sequence[bool] = (),
) -> Axes:
    """Checks the call. Under vmap, `types` are those of one entry, and `mapped` tells which inputs vary."""
    call, _ = encode(handle, types, attributes, algebra)
    rank, depths, shards, folds = _native.axes(handle, form, *call, mapped)
    return Axes(rank, depths, [Axis(*axis) for axis in shards], folds)
