"""Any plugin's op as a module."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dlop import library
from dlop._elementwise import Elementwise
from dlop.nn._module import Fusible
from dlop.nn._stage import EXTRA, Stage
from dlop.torch._direct import call
from dlop.torch._runtime import ArgumentError


def _is_regular(op: library.Op) -> bool:
    """Whether a fused step can hold it. The others run on their own, through `torch.ops`."""
    form = op._forms[0]
    backward = op._library[form["backward"]]._forms[0] if form["backward"] else form
    return (
        len(op._forms) == 1
        and not any(param["mut"] for param in form["inputs"])
        and not any(param["optional"] and not param["saved"] for param in form["outputs"])
        and not any(
            param["format"] != "dense" or param["variadic"] or param["data_dependent"]
            for param in (*form["inputs"], *form["outputs"], *backward["outputs"])
        )
    )


def _hashable(value: object) -> object:
    plain = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return tuple(plain) if isinstance(plain, list) else plain


class Op(Fusible):
    """An op from a library, or a `dlop.elementwise` function, whose first input and output join the chain.

    Keywords give its attributes, and the tensors that the module owns: a `Parameter` as a parameter, and any
    other as a buffer. Its other required inputs are extra inputs, as is an optional one given as `...`.
    Its other outputs are extra outputs.
    """

    def __init__(self, op: library.Op | Elementwise, /, **named: Any) -> None:
        super().__init__()
        if not isinstance(op, library.Op | Elementwise):
            raise ArgumentError(
                f"Op: 'op' must be an op of a library, or elementwise; got {type(op).__name__}"
            )
        # An elementwise function pickles by name, where its op would name a file in a cache.
        self._source = op
        op = self._find()
        form = op._forms[0]
        shown = [param for param in form["outputs"] if not param["saved"]]
        if not form["inputs"] or not shown:
            raise ArgumentError(
                f"Op: {op.__name__} must have an input and an output; got {form['signature']}"
            )
        known = [each["name"] for each in form["inputs"][1:]] + [each["name"] for each in form["attributes"]]
        for name in named.keys() - known:
            raise ArgumentError(f"Op: {op.__name__} takes {', '.join(known) or 'no keywords'}; got '{name}'")

        self._operands = tuple(
            self._adopt(param["name"], named.pop(param["name"], None if param["optional"] else ...))
            for param in form["inputs"][1:]
        )
        self._attributes = tuple((name, _hashable(value)) for name, value in named.items())
        self._counts = self._operands.count(EXTRA), len(shown) - 1
        self._is_regular = _is_regular(op)
        self._is_random = form["draws"] > 0
        self._is_unary = not self._operands and all(
            param["type"] == "T[...]" and {"f16", "bf16", "f32"} <= set(param["dtypes"])
            for param in (form["inputs"][0], shown[0])
        )

    def _find(self) -> library.Op:
        """Notes the op as strings, which torch.compile can trace, and which hold only in this process."""
        op = self._source._op if isinstance(self._source, Elementwise) else self._source
        self._name, self._address = op.__name__, op._address
        return op

    def _adopt(self, name: str, value: object) -> str | None:
        if value is None or value is ...:
            return None if value is None else EXTRA
        if not isinstance(value, torch.Tensor):
            raise ArgumentError(f"Op: '{name}' must be a tensor, None or ...; got {type(value).__name__}")
        if isinstance(value, torch.nn.Parameter):
            self.register_parameter(name, value)
        else:
            self.register_buffer(name, value)
        return name

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._find()

    def extra_repr(self) -> str:
        op = Stage(self._name, library=self._address).find()
        return ", ".join([op.__qualname__, *(f"{name}={value!r}" for name, value in self._attributes)])

    def _branches(self) -> tuple[int, int]:
        return self._counts

    def _fuses(self, autocast: bool) -> bool:
        # The bridge has the policy for autocast, which leaves a unary op's dtype as it is.
        return self._is_regular and (self._is_unary or not autocast)

    def _stage(self, dtype: torch.dtype, fp8: bool) -> Stage:
        return Stage(self._name, self._attributes, self._operands, self._address)

    def _unfused(self, x: torch.Tensor, extras: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        operands = self._inputs(self._operands, extras)
        outputs = call(self._address, self._name, x, *operands, **dict(self._attributes))
        return outputs if self._counts[1] else (outputs,)

    def _check_call(self, x: object, extras: Sequence[object], expected: int) -> None:
        # The op itself checks a list or a sparse array.
        if self._is_regular or len(extras) != expected:
            super()._check_call(x, extras, expected)
