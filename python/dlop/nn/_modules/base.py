"""What the modules of dlop.nn share."""

from collections.abc import Sequence
from typing import Any

import torch

from dlop.nn._steps import compiled
from dlop.nn._steps.obstacles import CAN_FUSE, NO_NATIVE_AUTOGRAD
from dlop.nn._steps.stage import EXTRA, Changed, Stage, is_number
from dlop.nn._steps.step import Step
from dlop.torch import _private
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
            if not isinstance(tensor, torch.Tensor | torch.fx.Proxy):
                what = f"extra input {at - 1}" if at else "'input'"
                raise ArgumentError(f"{name}: {what} must be a tensor; got {type(tensor).__name__}")


def traced_extras(extra_inputs: Any, count: int) -> tuple[Any, ...]:
    """torch.fx gives the model that it traces one proxy for all of `*extra_inputs`."""
    is_one = isinstance(extra_inputs, torch.fx.Proxy)
    return tuple(extra_inputs[at] for at in range(count)) if is_one else tuple(extra_inputs)


def operands_of(module: "Fusible", stage: Stage | None) -> list[tuple[Any, str]]:
    """Where each of the stage's tensors after the first comes from."""
    return [] if stage is None else [(module, name) for name in stage.operands if name is not None]


def gather(x: Any, operands: Sequence[tuple[Any, str]], extras: Sequence[Any]) -> list[Any]:
    """A step's inputs."""
    given = iter(extras)
    return [x, *[next(given) if name == EXTRA else getattr(module, name) for module, name in operands]]


def why_not_just(module: torch.nn.Module, kind: type[Branching]) -> str:
    """Why calling it might do anything but run that class's `forward`."""
    if not CAN_FUSE:
        return NO_NATIVE_AUTOGRAD
    if type(module).forward is not kind.forward or "forward" in module.__dict__:
        return "it overrides `forward`"
    if any(_private.hooks_of(module)):
        return "it has a hook"
    return "all modules have a hook, as under FlopCounterMode" if any(_private.hooks_of(None)) else ""


class Fusible(Branching):
    """A module that is one op of a step."""

    _changed: tuple[tuple[str, Changed], ...] = ()

    def _note_edit(self, name: str, old: object, new: object) -> None:
        """Of an attribute that no shape depends on."""
        changed = dict(self._changed)
        before = changed.pop(name, None)
        if is_number(old) and is_number(new) and (before or old != new):
            changed[name] = Changed(before.first if before else old, new)  # type: ignore[arg-type]
        self.__dict__["_changed"] = tuple(changed.items())

    def _traced(self, name: str) -> Changed | None:
        """What torch.compile must read in place of this attribute, if anything."""
        return dict(self._changed).get(name) if torch.compiler.is_dynamo_compiling() else None

    def _stage(self) -> Stage | None:
        """Its op, or None if it has nothing to do."""
        raise NotImplementedError

    def _why_alone(self) -> str:
        """Why no step can hold it."""
        return ""

    def _branches(self) -> tuple[int, int]:
        stage = self._stage()
        return (0, 0) if stage is None else (stage.operands.count(EXTRA), stage.extra_outputs)

    def _writes_input(self) -> bool:
        return self.__dict__.get("inplace") is True

    def _in_place(self, x: torch.Tensor) -> torch.Tensor:
        y = self._run(x, ())[0]
        return x if y is x else x.copy_(y)

    def _run(self, x: Any, extras: Sequence[Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            stage = self._stage()
            return compiled.run(
                () if stage is None else (stage,), True, gather(x, operands_of(self, stage), extras)
            )
        step: Any
        edits, step, stage = self._planned or (None, None, None)
        if edits != self._edits:
            before, stage = stage, self._stage()
            step = step if step and stage == before else Step(() if stage is None else (stage,), True, step)
            self.__dict__["_planned"] = self._edits, step, stage
        return step(gather(x, operands_of(self, stage), extras))

    def forward(self, input: torch.Tensor, *extra_inputs: torch.Tensor) -> Any:
        takes, gives = self._branches()
        if isinstance(input, torch.fx.Proxy):
            extra_inputs = traced_extras(extra_inputs, takes)
            # As a module of torch.nn does, it stays one node, and so follows the traced model's `eval()`.
            tracer = input.tracer
            if (
                isinstance(tracer, torch.fx.Tracer)
                and tracer.root is not self
                and not why_not_just(self, Fusible)
            ):
                node = tracer.create_proxy(
                    "call_module", tracer.path_of_module(self), (input, *extra_inputs), {}
                )
                return tuple(node[at] for at in range(1 + gives)) if gives else node
        self._check_call(input, extra_inputs, takes)
        if self._writes_input():
            return self._in_place(input)
        outputs = self._run(input, extra_inputs)
        return tuple(outputs) if gives else outputs[0]
