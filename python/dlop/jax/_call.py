"""What is static in a call: the op, its attributes, and what follows from the inputs' types."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import jax

from dlop._core import dtypes, rules, shapes
from dlop._core.errors import ArgumentError, blamed
from dlop.jax import _words
from dlop.library import Library, Op

if TYPE_CHECKING:
    from dlop._native import Form

# By position, as dlop._core.rules counts them.
Tensors = tuple[Any, ...]


class Traced(NamedTuple):
    """Stands for an attribute whose value is among the call's words."""

    code: str
    size: shapes.Size | None = None  # its value, if that is a symbolic size of an export


@dataclasses.dataclass(frozen=True)
class Open:
    """A size that depends on the data. Its number, from 1, tells it from the call's others."""

    bound: shapes.Size
    number: int


# For each padded tensor, by position: the dimension, and the number of its true size.
Padded = dict[int, tuple[int, int]]


def _bound(size: shapes.Size) -> shapes.Size:
    return size.bound if isinstance(size, Open) else size


@dataclasses.dataclass
class _Dimensions(shapes.Algebra):
    """Sizes are symbolic only in an export. Conditions on them are checked when the op runs."""

    op: str
    num_open: int = 0

    def combine(self, operation: str, a: shapes.Size, b: shapes.Size) -> shapes.Size:
        if isinstance(a, Open) or isinstance(b, Open):
            raise ArgumentError(f"{self.op}: JAX cannot compute a size from one that depends on the data")
        if operation in ("==", "!=", "<", "<="):
            raise ArgumentError(f"{self.op}: JAX cannot express a size that compares symbolic sizes")
        if operation in ("min", "max"):
            return getattr(jax.core, f"{operation}_dim")(a, b)
        return super().combine(operation, a, b)

    def data_dependent(self, bound: shapes.Size) -> Open:
        self.num_open += 1
        return Open(_bound(bound), self.num_open)


def dense_form(op: Op) -> int:
    """The index of the form that JAX can run."""
    sparse = [[p for p in form["inputs"] + form["outputs"] if p["format"] != "dense"] for form in op._forms]
    if all(sparse):
        raise ArgumentError(
            f"{op.__name__}: JAX cannot run it, since '{sparse[0][0]['name']}' is {sparse[0][0]['format']} "
            "and XLA's buffers are dense"
        )
    return sparse.index([])


@dataclasses.dataclass(frozen=True)
class Call:
    """A call's results are its outputs, the new values of its `mut` inputs, and its data-dependent sizes."""

    library: Library
    op: Op
    attributes: dict[str, Any] = dataclasses.field(compare=False)
    unwanted: int = 0  # a bit for each output of the signature
    constants: tuple[tuple[int, int], ...] = ()  # the position and identity of each input that never changes
    num_outputs: int | None = None  # once it is settled
    # A derivative may take its forward's padded tensors. Their true sizes are the last of its words.
    padded: tuple[tuple[int, tuple[int, int]], ...] = ()  # the items of a Padded
    num_sizes: int = 0
    # Stands for the attributes in comparisons, where 0.0 must differ from -0.0, and NaN equal itself.
    _spelling: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_spelling", repr(self.attributes))

    def __repr__(self) -> str:
        return f"{self.op.__qualname__}({', '.join(f'{k}={v!r}' for k, v in self.attributes.items())})"

    @property
    def form(self) -> "Form":
        return self.op._forms[dense_form(self.op)]

    def places(self, inputs: Tensors) -> tuple[rules.Places, rules.Places]:
        return rules.places(self.op._handle, dense_form(self.op), len(inputs), self.num_outputs)

    def settled(self, inputs: Tensors) -> Self:
        """Checks the call against the signature, and counts its outputs."""
        return dataclasses.replace(self, num_outputs=len(shapes.infer(*self._described(inputs))))

    def wiring(self, inputs: Tensors, tangent: bool = False) -> rules.Wiring:
        source = self.op._having("tangent" if tangent else "backward")
        return rules.Wiring(source._handle, dense_form(self.op), len(inputs), self.num_outputs, tangent)

    def derived(self, kind: Literal["backward", "tangent"]) -> Op | None:
        source = self.op._having(kind)
        name = source._forms[dense_form(self.op)][kind]
        return None if name is None else source._library[name]

    def keeping_for(self, wanted: int) -> Self:
        """The call that also makes the saved outputs which the gradients of these input params need."""
        needless = [
            rules.needless_outputs(self.op._handle, dense_form(self.op), mask) for mask in (0, wanted)
        ]
        return dataclasses.replace(self, unwanted=self.unwanted & ~(needless[0] & ~needless[1]))

    def derivative(
        self,
        op: Op,
        wiring: rules.Wiring,
        wanted: Sequence[bool],
        words: jax.Array | None,
        outputs: Padded,
    ) -> tuple[Self, jax.Array | None]:
        """The call of its backward or its tangent op, and that one's words.

        `words` are its own, and then the sizes that it found for the padded `outputs`.
        """
        attributes = list(self.attributes.items())
        constants = dict(self.constants)
        sources = list(enumerate(wiring.sources))
        kept = tuple(
            (at, constants[own]) for at, (role, own, _) in sources if role == "input" and own in constants
        )
        inputs = dict(self.padded)
        sides = {"input": inputs, "tangent": inputs, "output": outputs, "grad": outputs}
        padded = tuple((at, sides[role][own]) for at, (role, own, _) in sources if own in sides[role])
        call = type(self)(
            op._library,
            op,
            dict(attributes[at] for at in wiring.attributes),
            wiring.unwanted(wanted),
            kept,
            padded=padded,
            num_sizes=max((number for _, (_, number) in padded), default=0),
        )
        if words is None:
            return call, None
        first = _words.KEY_LENGTH * bool(self.form["draws"])
        starts = [first + 2 * self.traced.index(name) for name in call.traced]
        parts = [words[:first]] * bool(call.form["draws"]) + [words[at : at + 2] for at in starts]
        sizes = [words[first + 2 * len(self.traced) :][: call.num_sizes]] if padded else []
        return call, _words.joined(parts + sizes)

    @property
    def traced(self) -> list[str]:
        return [name for name, value in self.attributes.items() if isinstance(value, Traced)]

    def written(self, inputs: Tensors) -> list[int]:
        """The positions of the `mut` inputs."""
        params = self.places(inputs)[0].params
        return [at for at, param in enumerate(params) if param["mut"]]

    def _described(
        self, inputs: Tensors
    ) -> tuple[object, int, list[shapes.Type], dict[str, Any], shapes.Algebra]:
        """The call as the core takes it."""
        types: list[shapes.Type] = []
        for param, x in zip(self.places(inputs)[0].params, inputs, strict=True):
            try:
                types.append(None if x is None else (dtypes.name_of(x.dtype), x.shape))
            except ArgumentError as error:
                raise blamed(error, self.op.__name__, param["name"]) from None
        for at, (dim, number) in self.padded:
            if given := types[at]:
                dtype, shape = given
                types[at] = dtype, (*shape[:dim], Open(shape[dim], number), *shape[dim + 1 :])
        attributes = self.attributes | {
            name: shapes.Changing(self.attributes[name].size) for name in self.traced
        }
        algebra = _Dimensions(self.op.__name__, self.num_sizes)
        return self.op._handle, dense_form(self.op), types, attributes, algebra

    def axes(self, inputs: Tensors, mapped: Sequence[bool] = ()) -> rules.Axes:
        return rules.axes(*self._described(inputs), mapped)

    def open_sizes(self, inputs: Tensors) -> Padded:
        """The padded outputs whose sizes the kernel finds. Each of those sizes is a result."""
        return {at: own for at, own in self.padded_outputs(inputs).items() if own[1] > self.num_sizes}

    def padded_outputs(self, inputs: Tensors) -> Padded:
        """Among those that are made."""
        if not self.padded and not any(param["data_dependent"] for param in self.form["outputs"]):
            return {}
        outputs = enumerate(
            zip(shapes.infer(*self._described(inputs)), self.places(inputs)[1].indices, strict=True)
        )
        return {
            at: (dim, size.number)
            for at, (output, index) in outputs
            if output is not None and not self.unwanted >> index & 1
            for dim, size in enumerate(output[1])
            if isinstance(size, Open)
        }

    def result_types(self, inputs: Tensors) -> Tensors:
        places = self.places(inputs)[1]
        types: list[Any] = []
        for output, index in zip(shapes.infer(*self._described(inputs)), places.indices, strict=True):
            if output is None or self.unwanted >> index & 1:
                types.append(None)
                continue
            dtype = dtypes.to_numpy(output[0])
            if jax.dtypes.canonicalize_dtype(dtype) != dtype:
                raise ArgumentError(
                    f"{self.op.__name__}: '{places.declared[index]['name']}' is {output[0]}, which JAX has "
                    "only with jax_enable_x64"
                )
            types.append(jax.ShapeDtypeStruct([*map(_bound, output[1])], dtype))
        written = (inputs[at] for at in self.written(inputs))
        return (
            *types,
            *(None if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in written),
            *[jax.ShapeDtypeStruct((), "int32")] * len(self.open_sizes(inputs)),
        )
