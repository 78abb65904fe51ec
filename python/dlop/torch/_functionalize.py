"""Says why torch.func.functionalize fails on an op that writes an input.

That transform takes no custom operator that mutates. A kernel of our own for it would also replace the way in
which torch.compile treats such operators, so the failure is only explained.
"""

from typing import Any

import torch

from dlop.torch._primitive import Primitive
from dlop.torch._runtime import ArgumentError

_KEY = "FuncTorchDynamicLayerFrontMode"


def add(primitive: Primitive, owner: torch.library.Library) -> None:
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
