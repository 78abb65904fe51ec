"""What the modules of dlop.nn share."""

from collections.abc import Sequence
from typing import Any

import torch

from dlop.nn import _precision
from dlop.nn._precision import Autocast
from dlop.nn._run import Run
from dlop.nn._stage import EXTRA, STANDARD_ADDRESS, Stage
from dlop.torch._direct import call
from dlop.torch._runtime import ArgumentError


class Branching(torch.nn.Module):
    """A module that is called as `(input, *extra_inputs)`, and returns `y` or `(y, *extra_outputs)`."""

    # Planning is kept from step to step for as long as this stays the same.
    _edits = 0
    _planned: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self.__dict__["_edits"] = self._edits + 1

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self.__dict__["_edits"] = self._edits + 1

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_planned", None)
        return state

    def _branches(self) -> tuple[int, int]:
        """How many extra inputs and extra outputs it has."""
        return 0, 0

    def _check_call(self, x: object, extras: Sequence[object], expected: int) -> None:
        name = type(self).__name__
        if len(extras) != expected:
            raise ArgumentError(f"{name}: it takes 'input' and {expected} extra input(s); got {len(extras)}")
        for at, tensor in enumerate((x, *extras)):
            if not isinstance(tensor, torch.Tensor):
                what = f"extra input {at - 1}" if at else "'input'"
                raise ArgumentError(f"{name}: {what} must be a tensor; got {type(tensor).__name__}")


class Fusible(Branching):
    """A module that is one op of a pipeline."""

    _is_random = False

    def _stage(self, dtype: torch.dtype, fp8: bool) -> Stage | None:
        """Its op for an input of this dtype, or None if it has nothing to do."""
        raise NotImplementedError

    def _fuses(self, autocast: bool) -> bool:
        return True

    def _autocast_dtype(
        self, x: torch.dtype, extras: Sequence[torch.dtype], autocast: Autocast
    ) -> torch.dtype:
        """The dtype in which PyTorch's own module would work."""
        return x

    def _tensor(self, name: str) -> Any:
        # A parametrization, or a replica's weight, is not among the parameters.
        tensor = self._parameters.get(name)
        return getattr(self, name) if tensor is None else tensor

    def _inputs(self, operands: Sequence[str | None], extras: Sequence[torch.Tensor]) -> list[Any]:
        given = iter(extras)
        return [
            name if name is None else next(given) if name == EXTRA else self._tensor(name)
            for name in operands
        ]

    def _unfused(self, x: torch.Tensor, extras: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Its outputs by way of `torch.ops`, which every mode, transform and tensor subclass understands."""
        stage = self._stage(x.dtype, _precision.state.fp8)
        if stage is None:
            return (x,)
        operands = self._inputs(stage.operands, extras)
        autocast = _precision.autocast_for(x, extras)
        if autocast is None or x.dtype not in _precision.CASTABLE:
            return (call(STANDARD_ADDRESS, stage.op, x, *operands, **dict(stage.attributes)),)
        dtype = self._autocast_dtype(x.dtype, autocast.extra_dtypes, autocast)
        operands = [tensor if tensor is None else tensor.to(dtype) for tensor in (x, *operands)]
        with torch.autocast(x.device.type, enabled=False):
            return (call(STANDARD_ADDRESS, stage.op, *operands, **dict(stage.attributes)),)

    def forward(self, input: torch.Tensor, *extra_inputs: torch.Tensor) -> Any:
        self._check_call(input, extra_inputs, self._branches()[0])
        if not self._fuses(torch._C._is_any_autocast_enabled()):
            outputs = self._unfused(input, extra_inputs)
        elif torch.compiler.is_compiling():
            outputs = Run(fuse=True).traced((self,), input, extra_inputs)
        else:
            if self._planned is None or self._planned[0] != self._edits:
                self.__dict__["_planned"] = self._edits, Run(fuse=True)
            outputs = self._planned[1]((self,), input, extra_inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
