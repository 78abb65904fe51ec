"""The operator through which PyTorch reaches an op's kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from dlop._core.op import Op

if TYPE_CHECKING:
    from dlop._native import Form

MaybeTensor = torch.Tensor | None
LAYOUTS = {"dense": torch.strided, "csr": torch.sparse_csr, "row_sparse": torch.sparse_coo}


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

    def split(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The inputs, with a variadic one spread out, and the extras."""
        count = len(self.forms[0]["inputs"])
        inputs, extras = list(arguments[:count]), list(arguments[count:])
        if self.is_variadic:
            inputs += inputs.pop()
        return inputs, extras

    def completed(self, arguments: Sequence[Any]) -> list[Any]:
        """With the trailing defaults, which PyTorch leaves out when it calls Python."""
        return [*arguments, *self._defaults[len(arguments) :]]

    @cached_property
    def _defaults(self) -> list[Any]:
        return [argument.default_value for argument in self.operator._schema.arguments]

    def call(self, inputs: Sequence[MaybeTensor], extras: Sequence[Any]) -> list[MaybeTensor]:
        """Runs the operator. Variadic inputs and outputs are spread out."""
        last = len(self.forms[0]["inputs"]) - 1
        gathered = [*inputs[:last], list(inputs[last:])] if self.is_variadic else inputs
        result = self.operator(*gathered, *extras)
        params = self.forms[0]["outputs"]
        outputs = list(result) if len(params) > 1 else [result] * len(params)
        if params and params[-1]["variadic"]:
            outputs += outputs.pop()
        return outputs

    def result(self, outputs: Sequence[Any]) -> Any:
        """Spread outputs, as the operator returns them."""
        params = self.forms[0]["outputs"]
        last = len(params) - 1
        gathered = [*outputs[:last], list(outputs[last:])] if params and params[-1]["variadic"] else outputs
        return tuple(gathered) if len(gathered) > 1 else gathered[0] if gathered else None

    def form_index(self, inputs: Sequence[MaybeTensor]) -> int:
        """The form that takes the inputs' layouts. If there is none, the kernel will say so."""
        for index, form in enumerate(self.forms):
            pairs = zip(inputs, form["inputs"], strict=False)
            if all(tensor is None or tensor.layout == LAYOUTS[param["format"]] for tensor, param in pairs):
                return index
        return 0

    def form(self, inputs: Sequence[MaybeTensor]) -> "Form":
        return self.forms[self.form_index(inputs)]
