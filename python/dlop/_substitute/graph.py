"""A model as a plain dataflow graph, which an adapter builds and the search reads."""

import enum
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# The sizes of a trial. A str is a symbol. An int is a fixed size that is too large to try, with its stand-in.
Sizes = Mapping[str | int, int]


@dataclass(frozen=True)
class Varying:
    """A size that differs from run to run. Two with one text are equal."""

    text: str
    symbols: tuple[str, ...] = field(compare=False)
    at: Callable[[Sizes], int] = field(compare=False)

    @classmethod
    def symbol(cls, name: str) -> "Varying":
        return cls(name, (name,), operator.itemgetter(name))


@dataclass(eq=False)
class Value:
    """A dense tensor. One that no node makes is an input or a weight, and may hold anything."""

    dtype: str  # by dlop's name
    shape: tuple[int | Varying, ...]
    device: str = "cpu"
    needs_grad: bool = False
    is_output: bool = False  # something that is not among the graph's nodes reads it
    writers: Sequence["Node"] = ()  # the nodes that may write its memory
    source: Any = None  # the adapter's own

    # `Graph` fills these in.
    producer: "Node | None" = field(default=None, repr=False)
    users: list["Node"] = field(default_factory=list, repr=False)
    is_constant: bool = False  # it follows from numbers and sizes alone

    @property
    def is_float(self) -> bool:
        return self.dtype in ("f16", "bf16", "f32", "f64")

    def dtype_with(self, floats: str | None) -> str:
        """Its dtype in a trial that gives every float the dtype `floats`, or with None its own."""
        return floats if floats and self.is_float else self.dtype

    def shape_at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(
            sizes.get(each, each) if isinstance(each, int) else each.at(sizes) for each in self.shape
        )


class Kind(enum.Enum):
    MOVE = enum.auto()  # a view, a slice, a copy, a cast between floats or a constant: it computes nothing
    COMPUTE = (
        enum.auto()
    )  # a pure function that is smooth, but for its `edges` and for ties of a row's maximum
    OPAQUE = enum.auto()  # never in a region: it is unknown, draws random numbers, writes, or has many steps


class Edge(NamedTuple):
    """A node changes branch where an element of one of its inputs meets another input's, or a number."""

    value: Value
    threshold: Value | float
    is_equality: bool = False  # the meeting is a branch of its own


class Window(NamedTuple):
    """`x[start:stop]` along an axis that is not the last. A negative bound counts from the end."""

    axis: int
    start: int | None
    stop: int | None


@dataclass(eq=False)
class Node:
    """One operation.

    Make scalar constants, axes and computed shapes part of the node that uses them, or nodes with no inputs.
    Any other value that a region reads must be an input of the op.
    """

    operation: str  # for the report
    kind: Kind
    inputs: list[Value]
    outputs: list[Value]
    key: Hashable = None  # nodes with equal keys compute the same from the same inputs
    where: str = ""  # for the report: its place in the model
    numbers: Sequence[
        Any
    ] = ()  # its constants, implied ones too: bools, ints, floats, strs and tuples of ints
    edges: Sequence[Edge] = ()  # of a comparison, a clamp, `abs`, `relu` and the like
    bounds: Sequence[int] = ()  # sizes at which it changes its ways, as `x[:64]` does at 64
    symbols: Sequence[str] = ()  # those that it reads as numbers, or in a shape
    window: Window | None = None  # if that is all that it does
    totals: bool = False  # it is a loss that also sums or averages its terms
    autocast: str | None = None  # the dtype of the autocast that it runs under
    scope: Hashable = None  # a region's nodes all have the same
    fault: str = ""  # for the report: why it is opaque, as in "draws random numbers"
    source: Any = None  # the adapter's own
    position: int = -1  # `Graph` fills it in


@dataclass
class Graph:
    nodes: list[Node]  # in the order in which they run
    sizes: Mapping[str, int]  # for each symbol, a value at which the graph runs

    def __post_init__(self) -> None:
        for position, node in enumerate(self.nodes):
            node.position = position
            for value in node.inputs:
                value.users.append(node)
            is_constant = node.kind is not Kind.OPAQUE and all(value.is_constant for value in node.inputs)
            for value in node.outputs:
                value.producer = node
                value.is_constant = is_constant and not value.writers and not value.needs_grad


@dataclass(eq=False)
class Region:
    """Nodes that one call might replace. One that makes a constant must stay if it has other users."""

    nodes: list[Node]  # in order
    inputs: list[Value]
    outputs: list[Value]  # all that is read outside

    @property
    def values(self) -> list[Value]:
        return self.inputs + [value for node in self.nodes for value in node.outputs]

    @property
    def numbers(self) -> list[Any]:
        return [number for node in self.nodes for number in node.numbers]

    @property
    def place(self) -> Node:
        """The node whose place the call takes: the last one before anything outside reads an output."""
        readers = (user.position for value in self.outputs for user in value.users if user not in self.nodes)
        first = min(readers, default=self.nodes[-1].position + 1)
        return next(node for node in reversed(self.nodes) if node.position < first)

    @property
    def key(self) -> Hashable:
        """Equal for regions that compute the same, on tensors of the same types."""
        values = self.values
        index = {value: at for at, value in enumerate(values)}
        return (
            tuple((each.dtype, each.shape, each.device, each.needs_grad) for each in values),
            tuple((node.key, node.autocast, *(index[each] for each in node.inputs)) for node in self.nodes),
            tuple(index[each] for each in self.outputs),
        )
