"""What the search asks of a framework, and the calls that it gives back.

Arrays pass in NumPy. Every float array is float64, and holds numbers that its tensor's dtype can hold. Any
other has its tensor's dtype. An adapter must not write to one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy.typing as npt

from dlop._core.op import Op
from dlop._substitute.graph import Region, Sizes, Value, Window

Array = npt.NDArray[Any]


class Rows(NamedTuple):
    """Gives a tensor this rank, by merging its leading dimensions or by adding leading ones."""

    rank: int


class Transpose(NamedTuple):
    """Of a matrix."""


class Reshape(NamedTuple):
    """A size is a number, -1, or the index of one of the region's inputs with one of its axes."""

    shape: tuple[int | tuple[int, int], ...]


class Total(NamedTuple):
    """The sum or the mean of all elements, as a scalar.

    With `labels`, the index of an input of the op, it takes only those whose label is not `ignored`.
    """

    mean: bool
    labels: int | None = None
    ignored: int = 0


Step = Window | Rows | Transpose | Reshape | Total


class Operand(NamedTuple):
    """A tensor on its way into the op, or out of it: it is cast to `dtype`, and then takes the steps."""

    at: int  # among the region's inputs, or among the op's outputs that are not `saved`
    dtype: str
    steps: tuple[Step, ...] = ()


@dataclass(frozen=True, eq=False)
class Call:
    """An op in the place of a region."""

    op: Op
    inputs: tuple[Operand | None, ...]  # for each input of the op
    attributes: dict[str, Any]  # a dtype is given by dlop's name
    outputs: tuple[Operand, ...]  # for each output of the region
    even: frozenset[str] = (
        frozenset()
    )  # symbols that a guard must keep even; none unless the adapter has guards


class Adapter(Protocol):
    """Either method may raise any Exception, to say that it cannot run on these inputs.

    `floats` is None for the dtypes that the graph has. Otherwise it is "f32" or "f64": every float tensor
    then has that dtype, whatever a cast says, and there is no autocast.

    `cotangents` has an array for each output of the region that needs a gradient, and is given only if one
    does. The results are then followed by the gradient of each input that needs one.
    """

    # Whether a call is made only at sizes that its op accepts. If not, an op that refuses some is not used.
    guards_sizes: bool

    def run(
        self,
        region: Region,
        inputs: Sequence[Array],
        wanted: Sequence[Value],
        sizes: Sizes,
        floats: str | None,
        cotangents: Sequence[Array] | None = None,
    ) -> list[Array]:
        """Runs the region's nodes on the CPU, and gives the `wanted` values, which may be any of its own.

        Where a node spells out a shape, as a reshape does, each fixed size `n` becomes `sizes.get(n, n)`.
        """

    def call(
        self,
        region: Region,
        call: Call,
        inputs: Sequence[Array],
        floats: str | None,
        cotangents: Sequence[Array] | None = None,
    ) -> list[Array]:
        """Runs the call as the rewritten model would, on the region's device, and gives the region's outputs.

        `inputs` are the region's. The dtypes in `call` already follow `floats`.
        """
