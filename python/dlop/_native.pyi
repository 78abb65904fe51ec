from collections.abc import Sequence
from typing import Any, Literal, Self, TypedDict, TypeVar, type_check_only

@type_check_only
class Library(TypedDict):
    address: int
    name: str
    path: str
    abi_needed: int
    ops: list[object]  # handles: capsules named "DlopOp"

@type_check_only
class Param(TypedDict):
    name: str
    type: str
    format: str
    dtypes: list[str]
    optional: bool
    variadic: bool
    may_be_empty: bool
    counted: bool  # a list of outputs whose length the attributes give
    mut: bool
    saved: bool
    batched: bool  # its shape starts with `...`
    summed: bool
    data_dependent: bool
    wanted_for: list[int]  # the inputs whose gradients a saved output is `for`
    rank: int  # not counting `...`; -1 if that varies
    type_variable: int | None  # equal for params that must have one dtype
    reuses: int | None  # an input's index
    views: int | None

@type_check_only
class Attribute(TypedDict):
    name: str
    type: str
    required: bool
    optional: bool  # it may be None
    # What depends on its value: nothing but the kernel and checks; a size too; or a rank, a dtype, the number
    # of outputs or a callback, so that inference needs a plain value.
    role: Literal["free", "size", "fixed"]
    default: object  # None if the attribute is required

@type_check_only
class Form(TypedDict):
    name: str
    signature: str
    doc: str
    inputs: list[Param]
    attributes: list[Attribute]
    outputs: list[Param]
    devices: list[str]
    draws: int
    synchronizes: bool
    backward: str | None
    tangent: str | None
    backward_inputs: list[tuple[str, int]]  # "input", "output" or an output's "grad", and its index
    backward_outputs: list[int]  # the inputs whose gradients they are

class Op:
    def __new__(cls, handle: object, /, *args: object) -> Self: ...
    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any: ...
    def vjp(self, /, *inputs_then_output_grads: Any, **attributes: Any) -> Any: ...
    # The results that a Wiring counts, saved outputs included. It writes to copies of the `mut` inputs.
    def _results(self, /, *arguments: Any, **named: Any) -> list[Any]: ...

_OpClass = TypeVar("_OpClass", bound=type[Op])

def called_natively(op_class: _OpClass, /) -> _OpClass: ...

class Constant:
    def __init__(self, array: object, /) -> None: ...
    def _memory(self) -> tuple[int, int]: ...  # an address and a size, which is 0 for a sparse one

class Wiring:
    """As in src/rules/wiring.h."""

    # `num_outputs` is needed only if a list of outputs is counted.
    def __init__(
        self,
        handle: object,
        form: int,
        num_inputs: int,
        /,
        num_outputs: int | None = None,
        tangent: bool = False,
    ) -> None: ...
    @property
    def written(self) -> list[int]: ...
    @property
    def sources(
        self,
    ) -> list[tuple[str, int, bool]]: ...  # a role as in Form, a position, and if it is optional
    @property
    def targets(self) -> list[int]: ...
    @property
    def attributes(self) -> list[int]: ...
    def obstacle(self, position: int, /) -> str: ...
    def fate(self, output: int, /) -> Literal["taken", "dropped", "refused"]: ...
    def unwanted(self, wanted: Sequence[bool], /) -> int: ...
    def reads(self, unwanted: int, /) -> list[bool]: ...

class Recording:
    """A row function's body, as it is read. An int stands for a node, and a float for itself."""

    def __init__(self, signature: str, /) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def num_inputs(self) -> int: ...
    # The first nodes: each one's name, its kind of number, whether it is a row, and its default.
    @property
    def parameters(self) -> list[tuple[str, Literal["float", "int", "bool"], bool, float | None]]: ...
    @property
    def sizes(self) -> list[str]: ...
    def apply(self, function: str, operands: Sequence[int | float], /) -> int: ...
    # Why the body disagrees with the signature, if it does, and the node at fault.
    def finish(self, results: Sequence[int | float], /) -> tuple[str, int] | None: ...
    def source(self) -> str: ...
    def domain(self) -> str: ...

# Its opcode's spelling, its operands, its input's index, its value if that is the same for all rows,
# whether it is computed exactly, and whether it is a bool.
_Node = tuple[str, list[int], int, float | None, bool, bool]

FUNCTIONS_OF_ONE: list[str]  # that a graph may call, by their names in C

def has_formula(handle: object, /) -> bool: ...

# A generated op's nodes, those of its outputs, and those that are true if an index is out of range.
def formula(
    handle: object, lengths: Sequence[int], attributes: Sequence[float], /
) -> tuple[list[_Node], list[int], list[int]]: ...

# Whether that call computes its rows in f64. `dtypes` are those of the inputs and then the outputs.
def needs_f64(
    handle: object, lengths: Sequence[int], attributes: Sequence[float], dtypes: Sequence[str], /
) -> bool: ...

# A library of the same function, its backward and its tangent op. None unless the op is generated.
def twin(handle: object, library: str, /) -> Library | None: ...

_Shape = tuple[str, Sequence[int]] | None

def version() -> str: ...
def load(path: bytes, replace: bool, /) -> Library: ...
def describe(handle: object, /) -> list[Form]: ...

# Gives the outputs, nodes and conditions of dlop_infer. Dimensions are DlopDims.
def infer(
    handle: object,
    form: int,
    inputs: Sequence[_Shape],
    num_symbols: int,
    attributes: dict[str, Any],
    changing: int,
    /,
) -> tuple[list[_Shape], list[tuple[int, int, int]], list[int]]: ...
def axes(
    handle: object,
    form: int,
    inputs: Sequence[_Shape],
    num_symbols: int,
    attributes: dict[str, Any],
    changing: int,
    mapped: Sequence[bool],
    /,
) -> tuple[int, list[int], list[tuple[str, list[int], list[int]]], bool]: ...
def places(
    handle: object, num_inputs: int, num_outputs: int | None, /
) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]: ...

# For each output's shape, its dimensions, outermost first. An input is a shape and strides.
def output_orders(
    handle: object,
    form: int,
    inputs: Sequence[tuple[Sequence[int], Sequence[int]] | None],
    shapes: Sequence[Sequence[int]],
    /,
) -> list[list[int]]: ...
def is_elementwise(handle: object, /) -> bool: ...
def keeps_order(handle: object, /) -> bool: ...

# A mask of the saved outputs that are not needed, from a mask of the input params whose gradients are.
def needless_outputs(handle: object, form: int, wanted: int, /) -> int: ...

# Each input's dtype under autocast to `lower`.
def autocast(handle: object, form: int, dtypes: Sequence[str | None], lower: str, /) -> list[str | None]: ...

# The form that takes these formats, if any does.
def form_index(handle: object, formats: Sequence[str | None], /) -> int | None: ...

# All the op's attributes, with defaults filled in, as an int, float, bool, str or tuple. A dtype is its name.
# Bit i of `unknown` lets attribute i be None.
def plain_attributes(handle: object, attributes: dict[str, Any], /, unknown: int = 0) -> dict[str, Any]: ...
def stage(handle: object, attributes: dict[str, Any], /) -> object: ...  # a capsule named "DlopStage"
def set_num_threads(count: int, /) -> None: ...
def set_switch(setting: int, on: bool, /) -> None: ...
def set_random_state(seed: int, offset: int, /) -> None: ...
def next_key(draws: int, /) -> tuple[int, int]: ...
