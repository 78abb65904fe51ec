"""What is static in a call: the op, its attributes, and the types that follow from the inputs' types."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import jax

from dlop import _native
from dlop._core import dtypes
from dlop._core.errors import ArgumentError, blamed
from dlop._variadic import spread
from dlop.library import Library, Op

if TYPE_CHECKING:
    from dlop._native import Form, Param

# In the signature's order with variadic ones spread out, and None for an absent one.
Tensors = tuple[Any, ...]

_FIRST_SYMBOL = -(2**63)
# By DlopDimOp, from 1, as far as the comparisons.
_ARITHMETIC = (
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a // b,
    lambda a, b: a % b,
    jax.core.min_dim,
    jax.core.max_dim,
)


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
    exported: bool = False  # then it has the one target that the exporter is told to allow
    # Stands for the attributes in comparisons, where 0.0 must differ from -0.0, and NaN equal itself.
    _spelling: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_spelling", repr(self.attributes))

    def __repr__(self) -> str:
        return f"{self.op.__qualname__}({', '.join(f'{k}={v!r}' for k, v in self.attributes.items())})"

    @property
    def form(self) -> "Form":
        return self.op._forms[dense_form(self.op)]

    def backward(self, unwanted: int) -> Self:
        op = self.library[self.form["backward"] or ""]
        attributes = {a["name"]: self.attributes[a["name"]] for a in op._forms[0]["attributes"]}
        return type(self)(self.library, op, attributes, unwanted)

    def written(self, inputs: Tensors) -> list[int]:
        params = spread(self.form["inputs"], len(inputs))
        return [at for at, param in enumerate(params) if param["mut"] and inputs[at] is not None]

    def result_params(self, inputs: Tensors, results: Tensors) -> list["Param"]:
        written = self.written(inputs)
        params = spread(self.form["inputs"], len(inputs))
        return spread(self.form["outputs"], len(results) - len(written)) + [params[at] for at in written]

    def result_types(self, inputs: Tensors) -> Tensors:
        """Checks the call against the signature."""
        name, form = self.op.__name__, self.form
        symbols: list[Any] = []

        def encode(size: Any) -> int:
            if isinstance(size, int):
                return size
            if size not in symbols:
                symbols.append(size)
            return _FIRST_SYMBOL + symbols.index(size)

        shapes = []
        for param, x in zip(spread(form["inputs"], len(inputs)), inputs, strict=True):
            try:
                shapes.append(None if x is None else (dtypes.name_of(x.dtype), [*map(encode, x.shape)]))
            except ArgumentError as error:
                raise blamed(error, name, param["name"]) from None
        outputs, nodes, _ = _native.infer(
            self.op._handle, dense_form(self.op), shapes, len(symbols), self.attributes
        )

        # Sizes are symbolic only in an export. Conditions on them are checked when the op runs.
        def decode(dim: int) -> Any:
            if dim >= -(2**62):
                return dim
            if dim - _FIRST_SYMBOL < len(symbols):
                return symbols[dim - _FIRST_SYMBOL]
            kind, a, b = nodes[dim - _FIRST_SYMBOL - len(symbols)]
            if kind > len(_ARITHMETIC):
                raise ArgumentError(f"{name}: JAX cannot express a size that compares symbolic sizes")
            return _ARITHMETIC[kind - 1](decode(a), decode(b))

        types: list[Any] = []
        for at, output in enumerate(outputs):
            index = min(at, len(form["outputs"]) - 1)
            if output is None or self.unwanted >> index & 1:
                types.append(None)
                continue
            dtype = dtypes.to_numpy(output[0])
            if jax.dtypes.canonicalize_dtype(dtype) != dtype:
                raise ArgumentError(
                    f"{name}: '{form['outputs'][index]['name']}' is {output[0]}, which JAX has only with "
                    "jax_enable_x64"
                )
            types.append(jax.ShapeDtypeStruct([*map(decode, output[1])], dtype))
        return (
            *types,
            *(jax.ShapeDtypeStruct(inputs[at].shape, inputs[at].dtype) for at in self.written(inputs)),
        )
