"""The modules that have one input, one output and no parameters."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from dlop.nn._modules.base import Fusible
from dlop.nn._steps.stage import Stage, is_number
from dlop.torch._runtime import ArgumentError


def _approximated(op: str, approximate: str) -> Stage:
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"{op}: 'approximate' must be 'none' or 'tanh'; got {approximate!r}")
    return Stage(op if approximate == "none" else f"{op}_tanh")


class ReLU(Fusible, torch.nn.ReLU):
    """As `torch.nn.ReLU`."""

    def _stage(self) -> Stage:
        return Stage("relu")

    def _in_place(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.relu(x, inplace=True)


class GELU(Fusible, torch.nn.GELU):
    """As `torch.nn.GELU`."""

    def _stage(self) -> Stage:
        return _approximated("gelu", self.approximate)


class SiLU(Fusible, torch.nn.SiLU):
    """As `torch.nn.SiLU`."""

    def _stage(self) -> Stage:
        return Stage("silu")

    def _in_place(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.silu(x, inplace=True)


class GEGLU(Fusible):
    """`gelu(a) * b`, where `a` and `b` are the first and second halves of the last dimension.

    `approximate` is `"none"` or `"tanh"`, as in `torch.nn.GELU`.
    """

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"

    def _stage(self) -> Stage:
        return _approximated("geglu", self.approximate)


class SwiGLU(Fusible):
    """`silu(a) * b`, where `a` and `b` are the first and second halves of the last dimension."""

    def _stage(self) -> Stage:
        return Stage("swiglu")


class _WithFloat(Fusible):
    """It has one number that users may change from step to step."""

    _NAME: str

    def __setattr__(self, name: str, value: Any) -> None:
        if name == self._NAME:
            old, new = (float(each) if is_number(each) else each for each in (self.__dict__.get(name), value))  # type: ignore[arg-type]
            self._note_edit(name, old, new)
        super().__setattr__(name, value)


class Dropout(_WithFloat, torch.nn.Dropout):
    """As `torch.nn.Dropout`, but it keeps no mask: the backward draws it again."""

    _NAME = "p"

    def _note_edit(self, name: str, old: object, new: object) -> None:
        super()._note_edit(name, old, None if new == 0 else new)  # 0 draws nothing, so it is another graph

    def _stage(self) -> Stage | None:
        p = self._traced("p") or self.p
        return Stage("dropout", (("p", p),), is_random=True) if self.training and p else None


class ConstantScale(_WithFloat):
    """Multiplies by `scale`."""

    _NAME = "scale"

    def __init__(self, scale: float) -> None:
        super().__init__()
        if not isinstance(scale, numbers.Number | torch.Tensor):
            raise ArgumentError(f"ConstantScale: 'scale' must be a number; got {type(scale).__name__}")
        self.scale = scale

    def extra_repr(self) -> str:
        return str(self.scale)

    def _stage(self) -> Stage:
        return Stage("scale", (("scale", self._traced("scale") or self.scale),))

    def _why_alone(self) -> str:
        return "its scale is a tensor" if not self._changed and isinstance(self.scale, torch.Tensor) else ""

    def _run(self, x: Any, extras: Sequence[Any]) -> Any:
        return (x * self.scale,) if self._why_alone() else super()._run(x, extras)


class Reshape(Fusible):
    """As `x.reshape(shape)`. One size may be -1."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def extra_repr(self) -> str:
        return str(self.shape)

    def _stage(self) -> Stage:
        return Stage("reshape", (("shape", tuple(self.shape)),), is_view=True)
