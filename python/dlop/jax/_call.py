"""What is static in a call: the op, its attributes, and what follows from the inputs' types."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import jax

from dlop._core import dtypes, rules, shapes
from dlop._core.errors import ArgumentError, blamed
from dlop.library import Library, Op

if TYPE_CHECKING:
    from dlop._native import Form

# By position, as dlop._core.rules counts them.
Tensors = tuple[Any, ...]


@dataclasses.dataclass
class _Dimensions(shapes.Algebra):
    """Sizes are symbolic only in an export. Conditions on them are checked when the op runs."""

    op: str

    def combine(self, operation: str, a: shapes.Size, b: shapes.Size) -> shapes.Size:
        if operation in ("==", "!=", "<", "<="):
            raise ArgumentError(f"{self.op}: JAX cannot express a size that compares symbolic sizes")
        if operation in ("min", "max"):
            return getattr(jax.core, f"{operation}_dim")(a, b)
        return super().combine(operation, a, b)


def dense_form(op: Op) -> int:
    """The index of the form that JAX can run."""
    sparse = [[p for p in form["inputs"] + form["outputs"] if p["format"] != "dense"] for form in op._forms]
    if all(sparse):
        raise ArgumentError(
            f"{op.__name__}: JAX cannot run it, since '{sparse[0][0]['name']}' is {sparse[0][0]['format']} "
            "and XLA's buffers are dense"
        )
    index = sparse.index([])
    for param in op._forms[index]["outputs"]:
        if param["data_dependent"]:
            raise ArgumentError(
                f"{op.__name__}: JAX cannot run it, since the size of '{param['name']}' depends on the data "
                "and XLA's shapes are static"
            )
    return index


@dataclasses.dataclass(frozen=True)
class Call:
    """A call's results are its outputs, and then the new values of its `mut` inputs."""

    library: Library
    op: Op
    attributes: dict[str, Any] = dataclasses.field(compare=False)
    unwanted: int = 0  # a bit for each output of the signature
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
        return rules.places(self.op._handle, dense_form(self.op), len(inputs))

    def wiring(self, inputs: Tensors) -> rules.Wiring:
        return rules.Wiring(self.op._handle, dense_form(self.op), len(inputs))

    def backward(self, wiring: rules.Wiring, wanted: Sequence[bool]) -> Self:
        attributes = list(self.attributes.items())
        op = self.library[self.form["backward"] or ""]
        return type(self)(
            self.library, op, dict(attributes[at] for at in wiring.attributes), wiring.unwanted(wanted)
        )

    def written(self, inputs: Tensors) -> list[int]:
        """The positions of the `mut` inputs."""
        params = self.places(inputs)[0].params
        return [at for at, param in enumerate(params) if param["mut"] and inputs[at] is not None]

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
        return self.op._handle, dense_form(self.op), types, self.attributes, _Dimensions(self.op.__name__)

    def axes(self, inputs: Tensors, mapped: Sequence[bool] = ()) -> rules.Axes:
        return rules.axes(*self._described(inputs), mapped)

    def result_types(self, inputs: Tensors) -> Tensors:
        """Checks the call against the signature."""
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
            types.append(jax.ShapeDtypeStruct(output[1], dtype))
        return (
            *types,
            *(jax.ShapeDtypeStruct(inputs[at].shape, inputs[at].dtype) for at in self.written(inputs)),
        )
