"""What PyTorch cannot do by itself to make an op that writes an input functional.

torch.func.functionalize takes no custom operator that mutates. A kernel of our own for it would also replace
the way in which torch.compile treats such operators, which needs no copy. So the failure is only explained,
unless the op gives a list, which torch.compile does not take either.
"""

import re
from collections.abc import Callable
from typing import Any

import torch

from dlop._core import rules
from dlop.torch import _schema
from dlop.torch._primitive import Primitive
from dlop.torch._runtime import ArgumentError

_KEY = "FuncTorchDynamicLayerFrontMode"


def explain(primitive: Primitive, owner: torch.library.Library) -> None:
    transform = torch.library.get_kernel(primitive.operator, _KEY)
    written = next(param["name"] for param in primitive.forms[0]["inputs"] if param["mut"])

    def kernel(keys: Any, *arguments: Any, **named: Any) -> Any:
        try:
            return transform.call_boxed(keys, *arguments, **named)
        except RuntimeError as error:
            if "We only support functionalizing operators" not in str(error):
                raise
            raise ArgumentError(
                f"{primitive.name}: it writes '{written}', and torch.func.functionalize takes no custom "
                "operator that writes; torch.compile and torch.export do"
            ) from None

    owner.impl(primitive.operator, kernel, _KEY, with_keyset=True)  # type: ignore[no-untyped-call]


def needs_copies(primitive: Primitive) -> bool:
    return primitive.mutates and any(param["variadic"] for param in primitive.forms[0]["outputs"])


def through_copies(
    primitive: Primitive,
    operator: Any,
    owner: torch.library.Library,
    define: Callable[[str], tuple[str, Any]],
) -> None:
    """Puts a pure operator in the place of `operator`. `define` makes one from a schema, and names it."""
    inputs, outputs = primitive.forms[0]["inputs"], primitive.forms[0]["outputs"]
    schema = _schema.primitive(
        primitive.forms[0], changing=primitive.changing if operator is primitive.twin else ()
    )
    parameters, _, returns = re.sub(r"\(a\d+!\)", "", schema).rpartition(" -> ")
    _, pure = define(f"{parameters} -> ({returns.strip('()')}, Tensor[])")

    def written(arguments: Any) -> list[torch.Tensor]:
        own = [(param, value) for param, value in zip(inputs, arguments, strict=False) if param["mut"]]
        return [each for each in rules.spread(*zip(*own, strict=True)) if each is not None]

    def on_copies(*arguments: Any) -> Any:
        copied = primitive.completed(arguments)
        for at, param in enumerate(inputs):
            if param["mut"] and copied[at] is not None:
                copied[at] = [*map(torch.clone, copied[at])] if param["variadic"] else copied[at].clone()
        results = operator(*copied)
        return *(results if len(outputs) > 1 else [results]), written(copied)

    def kernel(*arguments: Any) -> Any:
        arguments = (*primitive.completed(arguments),)
        *results, new_values = pure(*arguments)
        for target, value in zip(written(arguments), new_values, strict=True):
            target.copy_(value)
        return rules.returned(results)

    owner.impl(pure, on_copies, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(pure, on_copies, lib=owner)
    owner.impl(operator, kernel, "Functionalize")  # type: ignore[no-untyped-call]
