"""The modules that have parameters."""

from typing import Any

import torch
from torch.nn.utils.parametrize import is_parametrized

from dlop.nn._modules.base import Fusible
from dlop.nn._steps.stage import Stage


def _present(module: torch.nn.Module, *names: str) -> tuple[str | None, ...]:
    # A parametrized one is not computed just to learn that it is there.
    return tuple(
        name if is_parametrized(module, name) or getattr(module, name) is not None else None for name in names
    )


class Linear(Fusible, torch.nn.Linear):
    """As `torch.nn.Linear`. Under `dlop.nn.fp8()` it multiplies in FP8."""

    def _stage(self) -> Stage:
        return Stage("linear", operands=_present(self, "weight", "bias"))


class Bias(Fusible):
    """Adds the parameter `bias`, which has `size` elements and starts at zero, along the last dimension."""

    def __init__(self, size: int, *, device: Any = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.size = size
        self.bias = torch.nn.Parameter(torch.empty(size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set `bias` to zero."""
        torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return str(self.size)

    def _stage(self) -> Stage:
        return Stage("bias", operands=("bias",))


class LayerNorm(Fusible, torch.nn.LayerNorm):
    """As `torch.nn.LayerNorm`."""

    def _stage(self) -> Stage:
        attributes = ("normalized_shape", tuple(self.normalized_shape)), ("eps", self.eps)
        return Stage("layer_norm", attributes, _present(self, "weight", "bias"))


class RMSNorm(Fusible, torch.nn.RMSNorm):
    """As `torch.nn.RMSNorm`."""

    def _stage(self) -> Stage:
        attributes = ("normalized_shape", tuple(self.normalized_shape)), ("eps", self.eps)
        return Stage("rms_norm", attributes, _present(self, "weight"))
