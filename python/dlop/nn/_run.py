"""Neighbouring modules as one step: one call into C++, and one node for autograd."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from dlop import _torch_bridge
from dlop._core.errors import Error
from dlop.nn import _node, _precision, _traced
from dlop.nn._lowering import Lowered, lower
from dlop.nn._stage import Stage, make_pipeline
from dlop.torch._runtime import HAS_NATIVE_AUTOGRAD

if TYPE_CHECKING:
    from dlop.nn._module import Fusible

_MOST_PIPELINES = 64
_record = _node.Sequential.apply  # type: ignore[attr-defined]
Pipelines = dict[tuple[tuple[Stage, ...], bool], _torch_bridge.Pipeline]


def _unfused(modules: Sequence["Fusible"], x: Any, extras: Sequence[Any]) -> Sequence[Any]:
    outputs = []
    for module in modules:
        takes = module._branches()[0]
        x, *branches = module._unfused(x, extras[:takes])
        extras = extras[takes:]
        outputs += branches
    return x, *outputs


def _node_can_write(target: torch.Tensor) -> bool:
    """A node with several outputs cannot write a view, and would find out too late about a leaf."""
    return not torch.is_grad_enabled() or not (target._is_view() or (target.requires_grad and target.is_leaf))


class Run:
    """It holds no module, so that a model is freed as soon as it is dropped, and serves until one is edited.

    `pipelines` may outlast it: going back to an earlier state, as from `eval()` to `train()`, plans nothing.
    """

    def __init__(self, fuse: bool, pipelines: Pipelines | None = None) -> None:
        self._fuse = fuse
        self._pipelines = {} if pipelines is None else pipelines
        self._by_mode: dict[object, tuple[Lowered, _torch_bridge.Pipeline | None]] = {}
        self._latest: _torch_bridge.Pipeline | None = None

    def _prepare(
        self, modules: Sequence["Fusible"], *mode: Any
    ) -> tuple[Lowered, _torch_bridge.Pipeline | None]:
        if (known := self._by_mode.get(mode)) is not None:
            return known
        lowered = lower(modules, *mode)
        pipeline = self._pipelines.get((lowered.stages, self._fuse))
        if pipeline is None and lowered.stages:
            written = [target for target, _ in lowered.written]
            if len(self._pipelines) >= _MOST_PIPELINES:
                self._pipelines.clear()
            pipeline = self._pipelines[lowered.stages, self._fuse] = make_pipeline(
                lowered.stages, written, self._fuse
            )
        known = self._by_mode[mode] = lowered, pipeline
        return known

    def __call__(self, modules: Sequence["Fusible"], x: Any, extras: Sequence[Any]) -> Sequence[Any]:
        """Gives `(y, *extra_outputs)`."""
        autocast = _precision.autocast_for(x, extras) if torch._C._is_any_autocast_enabled() else None
        mode = x.dtype, _precision.state.fp8, autocast
        lowered, pipeline = self._prepare(modules, *mode, True)
        if pipeline is None or not HAS_NATIVE_AUTOGRAD:
            return _unfused(modules, x, extras)
        inputs = lowered.inputs(modules, x, extras)
        written = tuple(inputs[target] for target, _ in lowered.written) if lowered.written else ()
        if written and not all(map(_node_can_write, written)):
            lowered, pipeline = self._prepare(modules, *mode, False)
            inputs, written = lowered.shielded(inputs), ()
            assert pipeline is not None

        result = pipeline.forward(inputs, lowered.key(x), None)
        if result is None:
            return _unfused(modules, x, extras)
        self._latest = pipeline
        outputs: Sequence[Any]
        outputs, saved, hidden, tape = result
        if tape is not None:
            constants = {} if x.requires_grad else {at: outputs[at] for at in lowered.constants(inputs)}
            step = pipeline, tape, outputs, hidden, saved, written, constants
            outputs = _record(step, *inputs)[: len(outputs)]
            if constants:
                outputs = [constants.get(at, output) for at, output in enumerate(outputs)]
        elif written:
            torch.autograd.graph.increment_version(written)
        if not lowered.written:
            return outputs
        if not written:
            outputs = lowered.copy_sums(inputs, outputs)
        return [outputs[at] for at in lowered.shown]

    def traced(self, modules: Sequence["Fusible"], x: Any, extras: Sequence[Any]) -> Sequence[Any]:
        """The same, while PyTorch compiles or exports. An export, which outlives us, keeps each op."""
        lowered = lower(modules, x.dtype, _precision.state.fp8, _precision.autocast_for(x, extras), False)
        if not lowered.stages or not _traced.can_fuse(x, extras):
            return _unfused(modules, x, extras)
        inputs = lowered.shielded(lowered.inputs(modules, x, extras))
        outputs = list(_traced.forward(lowered.stages, self._fuse, inputs, lowered.key(x)))
        for at in lowered.constants(inputs):
            outputs[at] = outputs[at].detach()
        outputs = lowered.copy_sums(inputs, outputs)
        return [outputs[at] for at in lowered.shown]

    def plan_ahead(self, modules: Sequence["Fusible"], like: torch.Tensor) -> _torch_bridge.Pipeline | None:
        """Plans for inputs that require grad, and that are as `like` is in dtype and device."""
        lowered, pipeline = self._prepare(modules, like.dtype, _precision.state.fp8, None, True)
        owned = [
            modules[index]._parameters.get(name) if name else None for index, name, _ in lowered.operands
        ]
        types = [
            (like.dtype, True) if each is None else (each.dtype, each.requires_grad)
            for each in (None, *owned)
        ]
        if pipeline is not None:
            # The call will say what is wrong, if the real inputs do not put it right.
            with contextlib.suppress(Error):
                pipeline.plan(
                    _traced.tape([(dtype, (), wanted) for dtype, wanted in types], like.device, None)
                )
                return pipeline
        return None

    def plan(self, modules: Sequence["Fusible"], like: torch.Tensor) -> str:
        pipeline = self._latest or self.plan_ahead(modules, like)
        return "nothing is planned\n" if pipeline is None else pipeline.plan(None)[0]
