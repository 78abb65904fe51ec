"""The container that fuses."""

import operator
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dlop.nn._module import Branching, Fusible
from dlop.nn._op import Op
from dlop.nn._run import Pipelines, Run

_edits_of = operator.attrgetter("_edits")


class Segment(NamedTuple):
    """Modules that run as one step; or with no run, one module that is called as any other is."""

    modules: tuple[Any, ...]
    run: Run | None
    extra_inputs: int
    extra_outputs: int


def _hooks(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    return (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )


def _global_hooks() -> tuple[dict[int, Any], ...]:
    home = torch.nn.modules.module
    return (
        home._global_forward_pre_hooks,
        home._global_forward_hooks,
        home._global_backward_pre_hooks,
        home._global_backward_hooks,
    )


def _is_just(module: torch.nn.Module, kind: type[Branching]) -> bool:
    """Whether calling it would run that class's `forward`, and nothing else."""
    return (
        isinstance(module, kind)
        and type(module).forward is kind.forward
        and "forward" not in module.__dict__
        and not any(_hooks(module) + _global_hooks())
    )


def _flatten(container: "Sequential") -> Iterator[Any]:
    for module in container._modules.values():
        if isinstance(module, Sequential) and _is_just(module, Sequential) and module.fuse == container.fuse:
            yield from _flatten(module)
        else:
            yield module


def _segments(container: "Sequential", autocast: bool, pipelines: Pipelines) -> list[Segment]:
    groups: list[tuple[bool, list[Any]]] = []
    for module in _flatten(container):
        fuses = _is_just(module, Fusible) and module._fuses(autocast)
        if fuses and groups and groups[-1][0]:
            groups[-1][1].append(module)
        else:
            groups.append((fuses, [module]))
    segments = []
    for fuses, modules in groups:
        counts = [each._branches() if isinstance(each, Branching) else (0, 0) for each in modules]
        run = Run(container.fuse, pipelines) if fuses else None
        segments.append(Segment(tuple(modules), run, sum(n for n, _ in counts), sum(n for _, n in counts)))
    return segments


def _descendants(container: "Sequential") -> Iterator[Branching]:
    for module in container._modules.values():
        if isinstance(module, Branching):
            yield module
        if isinstance(module, Sequential):
            yield from _descendants(module)


def _title(module: torch.nn.Module) -> str:
    return type(module).__name__ + (f"({module._name})" if isinstance(module, Op) else "")


class Layout:
    """A Sequential's segments, and what it takes to tell quickly whether they still hold."""

    def __init__(self, container: "Sequential", pipelines: Pipelines) -> None:
        self.pipelines = pipelines
        self.by_autocast = [_segments(container, autocast, pipelines) for autocast in (False, True)]
        self.latest = False  # whether the latest call was under autocast
        self.extra_inputs = sum(segment.extra_inputs for segment in self.by_autocast[0])
        self._watched = list(_descendants(container))
        self._own = container._modules
        self._lists = [
            each._modules.values() for each in (container, *self._watched) if isinstance(each, Sequential)
        ]
        hooks = [*_global_hooks(), *(each for module in self._watched for each in _hooks(module))]
        self._no_hooks = [each for each in hooks if not each]
        self._some_hooks = [each for each in hooks if each]
        self._state = container.fuse, *map(tuple, self._lists), *map(_edits_of, self._watched)

    def holds(self, container: "Sequential") -> bool:
        return (
            container._modules is self._own
            and (container.fuse, *map(tuple, self._lists), *map(_edits_of, self._watched)) == self._state
            and not any(self._no_hooks)
            and all(self._some_hooks)
        )


class Sequential(Branching, torch.nn.Sequential):
    """As `torch.nn.Sequential`, but neighbouring modules of `dlop.nn` run as one fused step.

    A call takes `(input, *extra_inputs)` and returns `(y, *extra_outputs)`, each in the order of the modules,
    or just `y` if there are no extra outputs. With `fuse` false, each op runs as it is.
    """

    def __init__(self, *modules: Any, fuse: bool = True) -> None:
        super().__init__(*modules)
        self.fuse = fuse
        like = self._typical_input()
        for segment in self._layout().by_autocast[0]:
            if segment.run is not None:
                segment.run.plan_ahead(segment.modules, like)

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

    def _layout(self) -> Layout:
        layout: Layout | None = self._planned
        if layout is None or not layout.holds(self):
            layout = self.__dict__["_planned"] = Layout(self, {} if layout is None else layout.pipelines)
        return layout

    def _branches(self) -> tuple[int, int]:
        counts = [each._branches() for each in self._modules.values() if isinstance(each, Branching)]
        return sum(n for n, _ in counts), sum(n for _, n in counts)

    def forward(self, input: Any, *extra_inputs: Any) -> Any:
        x = input
        autocast, traced = torch._C._is_any_autocast_enabled(), torch.compiler.is_compiling()
        if traced:
            segments, expected = _segments(self, autocast, {}), self._branches()[0]
        else:
            layout = self._layout()
            layout.latest = autocast
            segments, expected = layout.by_autocast[autocast], layout.extra_inputs
        if len(extra_inputs) != expected:
            self._check_call(x, extra_inputs, expected)

        extra_outputs: list[Any] = []
        branches: Sequence[Any]
        for modules, run, takes, gives in segments:
            extras, extra_inputs = extra_inputs[:takes], extra_inputs[takes:]
            if run is not None:
                self._check_call(x, extras, takes)
                x, *branches = run.traced(modules, x, extras) if traced else run(modules, x, extras)
            else:
                x, *branches = modules[0](x, *extras) if gives else (modules[0](x, *extras),)
            extra_outputs += branches
        return (x, *extra_outputs) if extra_outputs else x

    def plan(self) -> str:
        """The calls that each step makes, forward and backward.

        It shows the latest call; or before any, one whose inputs require grad and have the parameters' dtype.
        """
        layout, like = self._layout(), self._typical_input()
        parts = []
        for modules, run, _, _ in layout.by_autocast[layout.latest]:
            parts.append(", ".join(map(_title, modules)) + "\n")
            parts.append(
                textwrap.indent("called by itself\n" if run is None else run.plan(modules, like), "  ")
            )
        return "".join(parts).rstrip()
