"""The operator through which PyTorch reaches an op's kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import torch

from dlop._core import dtypes, errors, rules
from dlop._core.op import Op
from dlop.torch._runtime import ArgumentError

if TYPE_CHECKING:
    from dlop._native import Form

MaybeTensor = torch.Tensor | None
LAYOUTS = {"dense": torch.strided, "csr": torch.sparse_csr, "row_sparse": torch.sparse_coo}
_FORMATS = {layout: name for name, layout in LAYOUTS.items()}
_CHANGING = torch.Tensor, torch.SymInt, torch.SymFloat


def signed(word: int) -> int:
    """64 bits as a schema's int."""
    return word - 2**64 if word >= 2**63 else word


def is_changing(value: object) -> bool:
    """Whether an attribute's value is known only when a traced graph runs."""
    return any(
        isinstance(each, _CHANGING) for each in (value if isinstance(value, list | tuple) else (value,))
    )


def as_tensor(number: Any) -> Any:
    if number is None:
        return None
    if isinstance(number, torch.Tensor):
        # Inductor traces the twin again, and fails if that adds even a view.
        return (number.reshape(()) if number.dim() else number).to("cpu", torch.float64)
    # The compiler keeps a float symbolic in a product, and fixes it in any other way to make a tensor of it.
    return torch.ones((), dtype=torch.float64, device="cpu") * number


@dataclass(eq=False)
class Primitive:
    """A deterministic operator that gives every output, saved ones too, with None for an absent one.

    After the inputs come the extras: the attributes, `key` and `first` if the op is random, and a bit mask
    `unwanted` if it has an optional output.

    A compiler fixes an `int` or `float` argument, and compiles again for each new value. So a call whose
    attributes are symbolic goes to a twin of the operator, which takes ints as SymInts and floats as tensors.
    """

    source: Op
    operator: Any  # an OpOverload
    find: Callable[[Op], "Primitive"]  # for an op of its library, or of a twin
    twin: Any = None  # an OpOverload, if any attribute may change

    @cached_property
    def forms(self) -> list["Form"]:
        return self.source._forms

    @cached_property
    def handle(self) -> object:
        return self.source._handle

    @cached_property
    def name(self) -> str:
        return self.source.__name__

    @cached_property
    def is_random(self) -> bool:
        return self.forms[0]["draws"] > 0

    @cached_property
    def is_variadic(self) -> bool:
        return any(param["variadic"] for param in self.forms[0]["inputs"])

    @cached_property
    def mutates(self) -> bool:
        return any(param["mut"] for param in self.forms[0]["inputs"])

    @cached_property
    def takes_unwanted(self) -> bool:
        return any(param["optional"] for param in self.forms[0]["outputs"])

    @cached_property
    def num_attributes(self) -> int:
        return len(self.forms[0]["attributes"])

    @cached_property
    def changing(self) -> dict[int, str]:
        """The types of the attributes that may be symbolic, by index: no derivative fixes them either."""
        family, waiting = {}, [self.source]
        while waiting:
            if (op := waiting.pop()).__name__ not in family:
                family[op.__name__] = op
                names = (name for form in op._forms for name in (form["backward"], form["tangent"]) if name)
                waiting += [op._library[name] for name in names]
        attributes = (each for op in family.values() for form in op._forms for each in form["attributes"])
        fixed = {each["name"] for each in attributes if each["role"] == "fixed"}
        return {
            at: each["type"]
            for at, each in enumerate(self.forms[0]["attributes"])
            if each["type"] in ("int", "int[]", "float") and each["name"] not in fixed
        }

    @cached_property
    def num_extras(self) -> int:
        return self.num_attributes + 2 * self.is_random + self.takes_unwanted

    def places(
        self, inputs: Sequence[MaybeTensor], outputs: Sequence[Any] | None = None
    ) -> tuple[rules.Places, rules.Places]:
        """Of a call's inputs, and of its outputs, which must be given if attributes count them."""
        count = None if outputs is None else len(outputs)
        return rules.places(self.handle, self.form_index(inputs), len(inputs), count)

    def split(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The inputs, with lists spread out, and the extras."""
        params = self.forms[0]["inputs"]
        try:
            rules.check_lengths(self.name, params if self.is_variadic else (), arguments)
        except errors.ArgumentError as error:
            raise ArgumentError(str(error)) from None
        return rules.spread(params, arguments), list(arguments[len(params) :])

    def derivative(self, kind: Literal["backward", "tangent"], form: int) -> "Primitive | None":
        source = self.source._having(kind)
        name = source._forms[form][kind]
        return None if name is None else self.find(source._library[name])

    def extras_from(
        self, forward: "Primitive", extras: Sequence[Any], wiring: rules.Wiring, unwanted: int
    ) -> list[Any]:
        """Its own extras, as the backward or the tangent op of a call with these."""
        own = [extras[at] for at in wiring.attributes]
        if self.is_random:
            own += extras[forward.num_attributes : forward.num_attributes + 2]
        return own + [signed(unwanted)] * self.takes_unwanted

    def completed(self, arguments: Sequence[Any]) -> list[Any]:
        """With the trailing defaults, which PyTorch leaves out when it calls Python."""
        return [*arguments, *self.defaults[len(arguments) :]]

    @cached_property
    def defaults(self) -> list[Any]:
        """For each input and attribute. None if it has no default."""
        form = self.forms[0]
        return [None] * len(form["inputs"]) + [
            dtypes.to_torch(str(each["default"]))
            if each["type"] == "dtype" and each["default"]
            else each["default"]
            for each in form["attributes"]
        ]

    def call_gathered(self, inputs: Sequence[MaybeTensor], extras: Sequence[Any]) -> Any:
        """Runs the operator on spread inputs, and returns what it does."""
        gathered = self.places(inputs)[0].gather(inputs) if self.is_variadic else inputs
        if not any(is_changing(extras[at]) for at in self.changing):
            return self.operator(*gathered, *extras)
        kinds = self.changing
        return self.twin(
            *gathered,
            *(as_tensor(each) if kinds.get(at) == "float" else each for at, each in enumerate(extras)),
        )

    def call(self, inputs: Sequence[MaybeTensor], extras: Sequence[Any]) -> list[MaybeTensor]:
        """Runs the operator. Both the inputs and the outputs are spread out."""
        result, params = self.call_gathered(inputs, extras), self.forms[0]["outputs"]
        return rules.spread(params, result if len(params) > 1 else (result,))

    def result(self, inputs: Sequence[MaybeTensor], outputs: Sequence[Any]) -> Any:
        """Spread outputs, as the operator returns them."""
        return rules.returned(self.places(inputs, outputs)[1].gather(outputs))

    def form_index(self, inputs: Sequence[MaybeTensor]) -> int:
        """The form that takes the inputs' layouts. If there is none, the kernel will say so."""
        if len(self.forms) == 1:
            return 0
        formats = [None if tensor is None else _FORMATS.get(tensor.layout, "") for tensor in inputs]
        return rules.form_index(self.handle, formats) or 0

    def form(self, inputs: Sequence[MaybeTensor]) -> "Form":
        return self.forms[self.form_index(inputs)]
