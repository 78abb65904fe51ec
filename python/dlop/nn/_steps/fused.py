"""A step's pipelines, and how a call of one becomes a node of the autograd graph."""

from collections.abc import Sequence
from typing import Any

import torch

from dlop import _torch_bridge
from dlop._core import shapes
from dlop.nn._steps import node
from dlop.nn._steps.lowering import Lowered, lower
from dlop.nn._steps.precision import precision_for, uses_fp8
from dlop.nn._steps.stage import Pipelines, Stage, make_pipeline, make_tape, shielded, written_inputs
from dlop.nn._steps.unfused import Graph
from dlop.torch import _private


class _Variant:
    """One list of lowered stages."""

    def __init__(self, stages: tuple[Stage, ...], fuse: bool, earlier: Pipelines) -> None:
        self.graph, self.pipeline = Graph(stages), make_pipeline(stages, fuse, earlier)
        self._backwards: dict[object, node.Backward] = {}

    def op_by_op(self, inputs: list[Any], key: Any) -> tuple[Any, ...]:
        """Gives what the pipeline's forward does, by ops that a dispatch mode can see."""
        types = [(each.dtype, each.shape) for each in inputs]
        tape = make_tape(types, [each.requires_grad for each in inputs], inputs[0].device)
        self.graph.types(tape.types, shapes.Algebra())  # it refuses what the pipeline would
        values, saved = self.graph.forward(inputs, key), self.pipeline.plan(tape)[1]
        return [values[each] for each in self.graph.outputs], [values[each] for each in saved], tape

    def backward(self, tape: _torch_bridge.Tape) -> node.Backward:
        if (found := self._backwards.get(tape.wanted)) is None:
            found = self._backwards[tape.wanted] = node.Backward(self.graph, self.pipeline, tape)
        found.why_unfused = ""
        return found


def _node_can_write(target: torch.Tensor) -> bool:
    """A node with several outputs cannot write a view, and would find out too late about a leaf."""
    is_barred = _private.is_view(target) or (target.requires_grad and target.is_leaf)
    return not (is_barred and torch.is_grad_enabled())


class Fused:
    """Runs some stages on ordinary tensors. It lowers them once for each set of dtypes and each precision."""

    def __init__(self, stages: tuple[Stage, ...], fuse: bool, earlier: Pipelines) -> None:
        self._stages, self._fuse, self._earlier = stages, fuse, earlier
        self._has_product = any(stage.is_built_in("linear") for stage in stages)
        self._written = written_inputs(stages)
        self._lowerings: dict[object, tuple[Lowered, _Variant]] = {}
        self._variants: dict[tuple[Stage, ...], _Variant] = {}
        self.latest: tuple[_torch_bridge.Pipeline, node.Backward | None] | None = None

    def _prepare(self, inputs: list[Any], in_place: bool) -> tuple[Lowered, _Variant]:
        precision = precision_for(inputs[0], self._has_product and uses_fp8())
        call = tuple([each.dtype for each in inputs]), precision, in_place
        if (known := self._lowerings.get(call)) is None:
            stages, lowered = lower(self._stages, *call)
            if stages not in self._variants:
                self._variants[stages] = _Variant(stages, self._fuse, self._earlier)
            known = self._lowerings[call] = lowered, self._variants[stages]
        return known

    def run(self, inputs: list[Any], key: Any, op_by_op: bool = False) -> Sequence[Any]:
        written = [inputs[at] for at in self._written]
        in_place = all(map(_node_can_write, written))
        lowered, variant = self._prepare(inputs, in_place)
        if lowered.casts:
            inputs = lowered.cast(inputs)
        if not in_place:
            inputs, written = shielded(inputs, self._written), []

        outputs: Sequence[Any]
        outputs, saved, tape = (
            variant.op_by_op(inputs, key) if op_by_op else variant.pipeline.forward(inputs, key, None)
        )
        backward = None if tape is None else variant.backward(tape)
        self.latest = variant.pipeline, backward
        if backward is not None:
            constants = {at: outputs[at] for at in lowered.constants(inputs)}
            step = backward, tape, key, outputs, saved, written, constants.values()
            outputs = node.Sequential.apply(step, *inputs)[: len(outputs)]
            if constants:
                outputs = [constants.get(at, output) for at, output in enumerate(outputs)]
        elif written:
            torch.autograd.graph.increment_version(written)
        if not self._written:
            return outputs
        if not in_place:
            outputs = lowered.copy_sums(inputs, outputs)
        return [outputs[at] for at in lowered.shown]

    def plan_ahead(self, inputs: list[Any], wanted: list[bool]) -> str:
        """Plans for the dtypes and the device of `inputs`, and describes the plan."""
        lowered, variant = self._prepare(inputs, in_place=True)
        types = [(dict(lowered.casts).get(at, each.dtype), ()) for at, each in enumerate(inputs)]
        return variant.pipeline.plan(make_tape(types, wanted, inputs[0].device))[0]
