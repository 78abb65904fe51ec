"""The container that fuses."""

import operator
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dlop.nn._modules.base import Branching, Fusible, gather, operands_of, traced_extras, why_not_just
from dlop.nn._modules.op import Op
from dlop.nn._steps import compiled
from dlop.nn._steps.obstacles import CAN_FUSE
from dlop.nn._steps.stage import Stage
from dlop.nn._steps.step import Step
from dlop.torch import _private

_MOST_STEPS = 256
_edits_of = operator.attrgetter("_edits")


class _Segment(NamedTuple):
    """Modules that run as one step; or with no stages, one module that is called as any other is."""

    modules: tuple[Any, ...]
    stages: tuple[Stage, ...] | None
    operands: tuple[tuple[Any, str], ...]
    extra_inputs: int
    extra_outputs: int
    why: str  # it is called by itself, or is not part of the step before it


def _alone(module: torch.nn.Module, why: str) -> _Segment:
    takes, gives = module._branches() if isinstance(module, Branching) else (0, 0)
    return _Segment((module,), None, (), takes, gives, why)


def _members(container: "Sequential") -> Iterator[tuple[Any, str]]:
    """The modules, with nested Sequentials flattened, and why each must be called by itself."""
    for module in container:
        if isinstance(module, Sequential):
            why = why_not_just(module, Sequential) or (
                "" if module.fuse == container.fuse else "its `fuse` differs"
            )
            yield from [(module, why)] if why else _members(module)
        elif isinstance(module, Fusible):
            yield module, why_not_just(module, Fusible) or module._why_alone()
        else:
            yield module, "it is not a module of dlop.nn"


def _segments(container: "Sequential") -> list[_Segment]:
    segments: list[_Segment] = []
    for module, why in _members(container):
        stage = None if why else module._stage()
        before = segments[-1].stages if segments else None
        if stage is not None and module._writes_input() and (not before or before[-1].is_view):
            why = "it has inplace=True, and its input can be seen outside the step"
        if why:
            segments.append(_alone(module, why))
            continue
        # Each random op draws a key of its own, so that its numbers do not depend on what was fused.
        if stage is not None and stage.is_random and any(each.is_random for each in before or ()):
            before, why = None, "a step holds one random op at most"
        last = _Segment((), (), (), 0, 0, why) if before is None else segments.pop()
        takes, gives = module._branches()
        segments.append(
            _Segment(
                (*last.modules, module),
                (before or ()) + (() if stage is None else (stage,)),
                (*last.operands, *operands_of(module, stage)),
                last.extra_inputs + takes,
                last.extra_outputs + gives,
                last.why,
            )
        )
    return segments


def _descendants(container: "Sequential") -> Iterator[Branching]:
    for module in container:
        if isinstance(module, Branching):
            yield module
        if isinstance(module, Sequential):
            yield from _descendants(module)


def _title(module: torch.nn.Module) -> str:
    return type(module).__name__ + (f"({module._name})" if isinstance(module, Op) else "")


def _owned(segment: _Segment) -> list[Any]:
    """For each input of the step, the parameter that it is, or None. No parametrization is computed."""
    parameters = (dict(module.named_parameters(recurse=False)).get(name) for module, name in segment.operands)
    return [None, *parameters]


class _Layout:
    """A Sequential's segments and their steps, and what it takes to tell quickly whether they still hold."""

    def __init__(self, container: "Sequential", before: "_Layout | None") -> None:
        self.segments = _segments(container)
        self.extra_inputs = sum(segment.extra_inputs for segment in self.segments)
        # Going back to an earlier state, as from `eval()` to `train()`, plans nothing.
        self._known: dict[object, Step] = before._known if before and len(before._known) < _MOST_STEPS else {}
        earlier = dict(enumerate(before.steps if before else ()))
        self.steps: list[Any] = [
            self._step(at, each.stages, container.fuse, earlier.get(at))
            for at, each in enumerate(self.segments)
        ]
        self.reasons = [segment.why for segment in self.segments]
        # Those of the layout that the latest call had, which may have been made under a passing hook.
        self.called_with: list[str] = before.called_with if before else []

        self._watched = list(_descendants(container))
        self._nested = [each for each in self._watched if isinstance(each, Sequential)]
        hooks = [each for module in (None, *self._watched) if CAN_FUSE for each in _private.hooks_of(module)]
        self._no_hooks = [each for each in hooks if not each]
        self._some_hooks = [each for each in hooks if each]
        self._state = self._state_of(container)

    def _step(
        self, at: int, stages: tuple[Stage, ...] | None, fuse: bool, before: Step | None
    ) -> Step | None:
        if stages is None:
            return None
        return self._known.setdefault((at, stages, fuse), Step(stages, fuse, before))

    def _state_of(self, container: "Sequential") -> tuple[Any, ...]:
        return container.fuse, tuple(container), *map(tuple, self._nested), *map(_edits_of, self._watched)

    def holds(self, container: "Sequential") -> bool:
        return self._state_of(container) == self._state and not any(self._no_hooks) and all(self._some_hooks)


class Sequential(Branching, torch.nn.Sequential):
    """As `torch.nn.Sequential`, but neighbouring modules of `dlop.nn` run as one fused step.

    A call takes `(input, *extra_inputs)` and returns `(y, *extra_outputs)`, each in the order of the modules,
    or just `y` if there are no extra outputs. Pass `fuse=False` to run each op separately.
    """

    def __init__(self, *modules: Any, fuse: bool = True) -> None:
        super().__init__(*modules)
        self.fuse = fuse
        self.plan()  # which matches fusions, so that the first call only binds shapes

    def __getitem__(self, idx: Any) -> Any:
        item = super().__getitem__(idx)
        if isinstance(idx, slice):
            item.fuse = self.fuse
        return item

    def __add__(self, other: Any) -> "Sequential":
        return Sequential(*super().__add__(other), fuse=self.fuse)

    def __mul__(self, other: int) -> "Sequential":
        return Sequential(*super().__mul__(other), fuse=self.fuse)

    def _typical_input(self) -> torch.Tensor:
        floats = (each for each in self.parameters() if each.is_floating_point())
        return next(floats, torch.empty(0, device="cpu"))

    def _layout(self) -> _Layout:
        layout: _Layout | None = self._planned
        if layout is None or not layout.holds(self):
            layout = self.__dict__["_planned"] = _Layout(self, layout)
        return layout

    def _branches(self) -> tuple[int, int]:
        counts = [each._branches() for each in self if isinstance(each, Branching)]
        return sum(n for n, _ in counts), sum(n for _, n in counts)

    def forward(self, input: Any, *extra_inputs: Any) -> Any:
        x, layout = input, None
        if torch.compiler.is_dynamo_compiling():
            segments, expected = _segments(self), self._branches()[0]
        elif isinstance(input, torch.fx.Proxy):
            segments, expected = [_alone(module, "") for module in self], self._branches()[0]
            extra_inputs = traced_extras(extra_inputs, expected)
        else:
            layout = self._layout()
            segments, expected, layout.called_with = layout.segments, layout.extra_inputs, layout.reasons
        if len(extra_inputs) != expected:
            self._check_call(x, extra_inputs, expected)

        extra_outputs: list[Any] = []
        branches: Sequence[Any]
        for at, (modules, stages, operands, takes, gives, _) in enumerate(segments):
            extras, extra_inputs = extra_inputs[:takes], extra_inputs[takes:]
            if stages is None:
                x, *branches = modules[0](x, *extras) if gives else (modules[0](x, *extras),)
            else:
                self._check_call(x, extras, takes)
                inputs = gather(x, operands, extras)
                x, *branches = (
                    compiled.run(stages, self.fuse, inputs) if layout is None else layout.steps[at](inputs)
                )
            extra_outputs += branches
        return (x, *extra_outputs) if extra_outputs else x

    def plan(self) -> str:
        """The calls that each step makes, forward and backward, and the reason for whatever is not fused.

        It describes the latest call. Before the first call, it assumes inputs that require grad and have the
        parameters' dtype.
        """
        layout, like = self._layout(), self._typical_input()
        parts = []
        for segment, step in zip(layout.segments, layout.steps, strict=True):
            if step is None:
                text = f"called by itself, since {segment.why}\n"
            else:
                text = f"(a new step, since {segment.why})\n" * bool(segment.why) + step.plan(
                    _owned(segment), like
                )
            parts += [", ".join(map(_title, segment.modules)) + "\n", textwrap.indent(text, "  ")]
        passed = dict.fromkeys(why for why in layout.called_with if why and why not in layout.reasons)
        parts += [f"(in the latest call a module was not fused, since {why})\n" for why in passed]
        return "".join(parts).rstrip()
