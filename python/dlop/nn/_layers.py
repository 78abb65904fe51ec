"""The modules that have parameters."""

from collections.abc import Sequence
from typing import Any

import torch

from dlop.nn._module import Fusible
from dlop.nn._precision import Autocast
from dlop.nn._stage import Stage


def _present(module: torch.nn.Module, *names: str) -> tuple[str | None, ...]:
    # A parametrized one is not computed just to learn that it is there.
    return tuple(None if module._parameters.get(name, module) is None else name for name in names)


class Linear(Fusible, torch.nn.Linear):
    """As `torch.nn.Linear`. Under `dlop.nn.fp8()` it multiplies in FP8."""

    def _stage(self, dtype: torch.dtype, fp8: bool) -> Stage:
        return Stage("linear_fp8" if fp8 else "linear", operands=_present(self, "weight", "bias"))

    def _autocast_dtype(
        self, x: torch.dtype, extras: Sequence[torch.dtype], autocast: Autocast
    ) -> torch.dtype:
        return autocast.dtype


class Bias(Fusible):
    """Adds the parameter `bias`, which starts at zero, along the last dimension."""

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

    def _stage(self, dtype: torch.dtype, fp8: bool) -> Stage:
        return Stage("bias", operands=("bias",))


class _Norm(Fusible):
    def _autocast_dtype(
        self, x: torch.dtype, extras: Sequence[torch.dtype], autocast: Autocast
    ) -> torch.dtype:
        return torch.float32 if autocast.on_cuda else x


class LayerNorm(_Norm, torch.nn.LayerNorm):
    """As `torch.nn.LayerNorm`."""

    def _stage(self, dtype: torch.dtype, fp8: bool) -> Stage:
        attributes = ("normalized_shape", tuple(self.normalized_shape)), ("eps", self.eps)
        return Stage("layer_norm", attributes, _present(self, "weight", "bias"))


class RMSNorm(_Norm, torch.nn.RMSNorm):
    """As `torch.nn.RMSNorm`."""

    def _stage(self, dtype: torch.dtype, fp8: bool) -> Stage:
        computed_in = torch.float64 if dtype == torch.float64 else torch.float32
        eps = torch.finfo(computed_in).eps if self.eps is None else self.eps
        attributes = ("normalized_shape", tuple(self.normalized_shape)), ("eps", eps)
        return Stage("rms_norm", attributes, _present(self, "weight"))
