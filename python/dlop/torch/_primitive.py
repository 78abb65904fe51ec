"""The operator through which PyTorch reaches an op's kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from dlop._core import dtypes, rules
from dlop._core.op import Op

if TYPE_CHECKING:
    from dlop._native import Form

MaybeTensor = torch.Tensor | None
LAYOUTS = {"dense": torch.strided, "csr": torch.sparse_csr, "row_sparse": torch.sparse_coo}
_FORMATS = {layout: name for name, layout in LAYOUTS.items()}


@dataclass(eq=False)
class Primitive:
    """A deterministic operator that gives every output, saved ones too, with None for an absent one.

    After the inputs come the extras: the attributes, `key` and `first` if the op is random, and a bit mask
    `unwanted` if it has an optional output.
    """

    source: Op
    operator: Any  # an OpOverload
    siblings: Mapping[str, "Primitive"]  # by the op's name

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
    def num_extras(self) -> int:
        return self.num_attributes + 2 * self.is_random + self.takes_unwanted

    def places(self, inputs: Sequence[MaybeTensor]) -> tuple[rules.Places, rules.Places]:
        """Of a call's inputs, and of its outputs."""
        return rules.places(self.handle, self.form_index(inputs), len(inputs))

    def split(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The inputs, with lists spread out, and the extras."""
        params = self.forms[0]["inputs"]
        return rules.spread(params, arguments), list(arguments[len(params) :])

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
        return self.operator(
            *(self.places(inputs)[0].gather(inputs) if self.is_variadic else inputs), *extras
        )

    def call(self, inputs: Sequence[MaybeTensor], extras: Sequence[Any]) -> list[MaybeTensor]:
        """Runs the operator. Both the inputs and the outputs are spread out."""
        result, params = self.call_gathered(inputs, extras), self.forms[0]["outputs"]
        return rules.spread(params, result if len(params) > 1 else (result,))

    def result(self, inputs: Sequence[MaybeTensor], outputs: Sequence[Any]) -> Any:
        """Spread outputs, as the operator returns them."""
        return rules.returned(self.places(inputs)[1].gather(outputs))

    def form_index(self, inputs: Sequence[MaybeTensor]) -> int:
        """The form that takes the inputs' layouts. If there is none, the kernel will say so."""
        if len(self.forms) == 1:
            return 0
        formats = [None if tensor is None else _FORMATS.get(tensor.layout, "") for tensor in inputs]
        return rules.form_index(self.handle, formats) or 0

    def form(self, inputs: Sequence[MaybeTensor]) -> "Form":
        return self.forms[self.form_index(inputs)]
