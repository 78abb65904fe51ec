"""A pipeline's two passes, one op at a time, on the same saved tensors as the fused passes use.

So either backward can follow either forward. The one here is made of ops that PyTorch can see, batch and
differentiate again.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dlop._core import dtypes, rules, shapes
from dlop.nn._steps import bodies
from dlop.nn._steps.stage import Stage
from dlop.torch._runtime import Error, without_autocast

# As DlopStepSource: a stage and the index of its output, or -1 and the index of the pipeline's input.
Value = tuple[int, int]


class _Call(NamedTuple):
    stage: Stage
    inputs: list[Any]  # a Value, or None for an absent one
    outputs: list[Value]
    wiring: rules.Wiring

    def source(self, role: str, position: int) -> Any:
        return (self.inputs if role == "input" else self.outputs)[position]


class Graph:
    """The stages of a pipeline, as calls that read and write values."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.inputs = [(-1, at) for at in range(1 + sum(n is not None for s in stages for n in s.operands))]
        self.outputs = self.inputs[:1]
        # The outputs that are the chain's last tensor. The gradient of any passes through every stage.
        self.last_outputs = [0]
        self._calls: list[_Call] = []
        self._viewed: dict[Value, Value] = {}  # for each output that is a view, its input
        rest = self.inputs[1:]
        for index, stage in enumerate(stages):
            op, inputs = stage.find(), stage.take(self.outputs[0], rest)
            params = {(index, at): param for at, param in enumerate(op._forms[0]["outputs"])}
            self._calls.append(_Call(stage, inputs, list(params), rules.Wiring(op._handle, 0, len(inputs))))
            self._viewed |= {
                value: inputs[at] for value, each in params.items() if (at := each["views"]) is not None
            }
            self.outputs[0], *extra = (value for value, param in params.items() if not param["saved"])
            self.outputs += extra
            is_branch = stage.is_built_in("make_extra_output")
            self.last_outputs = [*self.last_outputs, len(self.outputs) - 1] if is_branch else [0]

    def types(self, given: Sequence[shapes.Type], algebra: shapes.Algebra) -> dict[Any, Any]:
        """The type of each value. It raises if an op refuses its inputs."""
        types: dict[Any, shapes.Type] = {None: None, **dict(zip(self.inputs, given, strict=True))}
        for stage, inputs, outputs, _ in self._calls:
            taken = [types[value] for value in inputs]
            made = shapes.infer(stage.find()._handle, 0, taken, dict(stage.attributes), algebra)
            types.update(zip(outputs, made, strict=True))
        return types

    def _tracked(self, wanted: Sequence[bool]) -> list[tuple[_Call, list[bool]]]:
        """The calls that a wanted gradient passes through, and which of their inputs need one."""
        tracked = {value for value, is_wanted in zip(self.inputs, wanted, strict=True) if is_wanted}
        calls = []
        for call in self._calls:
            if any(needed := [value in tracked for value in call.inputs]):
                tracked.update(call.outputs)
                calls.append((call, needed))
        return calls

    def kept(self, wanted: Sequence[bool], saved: Sequence[Value]) -> list[tuple[Value, int]]:
        """What each stage's backward reads, in the stages' order, and where that is among the plan's `saved`.

        A checkpoint matches its two runs' tensors by their order. This order stays the same if a hook makes
        one of those runs group the stages into other steps.
        """
        kept = []
        for call, needed in self._tracked(wanted):
            reads = call.wiring.reads(call.wiring.unwanted(needed))
            for (role, position, _), is_read in zip(call.wiring.sources, reads, strict=True):
                value = stored = call.source(role, position)
                while stored not in saved and stored in self._viewed:
                    stored = self._viewed[stored]
                if is_read and role != "grad" and stored in saved and not call.stage.is_built_in("reshape"):
                    kept.append((value, saved.index(stored)))
        return kept + [(value, at) for at, value in enumerate(saved) if all(at != each for _, each in kept)]

    def forward(self, inputs: Sequence[torch.Tensor], key: Any) -> dict[Any, Any]:
        """Every value, with no record for autograd."""
        values: dict[Any, Any] = {None: None, **dict(zip(self.inputs, inputs, strict=True))}
        with torch.no_grad(), without_autocast():
            for stage, taken, outputs, _ in self._calls:
                tensors = [values[value] for value in taken]
                # A mode that counts or caches products knows only PyTorch's own.
                is_product = stage.is_built_in("linear")
                made = (
                    [torch.nn.functional.linear(*tensors)]
                    if is_product
                    else stage.call(stage.op, tensors, key, 0)
                )
                values.update(zip(outputs, made, strict=True))
        return values

    def backward(
        self,
        types: Mapping[Any, Any],
        wanted: Sequence[bool],
        kept: Mapping[Value, torch.Tensor],
        given: Sequence[tuple[Value, torch.Tensor | None]],
        key: Any,
    ) -> list[torch.Tensor | None]:
        """The inputs' gradients, from those of any values. An input that none depends on gets None."""
        gradients: dict[Value, torch.Tensor] = {}

        def add(value: Value, gradient: torch.Tensor) -> None:
            dtype, shape = types[value]
            gradient = gradient if gradient.shape == tuple(shape) else gradient.sum_to_size(shape)
            gradient = gradient.to(dtypes.to_torch(dtype))
            gradients[value] = gradients[value] + gradient if value in gradients else gradient

        def tensor(value: Value, known: Mapping[Value, torch.Tensor], optional: bool) -> Any:
            if value in known or optional or types[value] is None:
                return known.get(value)
            return torch.zeros((), dtype=dtypes.to_torch(types[value][0]), device=device).expand(
                types[value][1]
            )

        for value, gradient in given:
            if gradient is not None:
                add(value, gradient if gradient.layout == torch.strided else gradient.to_dense())
                device = gradient.device

        for call, needed in reversed(self._tracked(wanted)):
            stage, inputs, outputs, wiring = call
            fates = {wiring.fate(at) for at, value in enumerate(outputs) if value in gradients}
            for at, is_needed in enumerate(needed):
                if fates and is_needed and (why := wiring.obstacle(at)):
                    raise Error(f"{stage.op}: cannot be differentiated, since {why}")
            if not fates - {"dropped"}:
                continue
            if "refused" in fates:
                why = "its backward takes no saved output's gradient"
                raise Error(f"{stage.op}: has no second derivative, since {why}")
            taken = [
                tensor(
                    call.source(role, at), gradients if role == "grad" else kept, optional and role == "grad"
                )
                for role, at, optional in wiring.sources
            ]
            with without_autocast():
                results = bodies.backward(stage, taken, key, needed) or stage.call(
                    stage.find()._forms[0]["backward"], taken, key, wiring.unwanted(needed)
                )
            for at, gradient in zip(wiring.targets, results, strict=True):
                if needed[at] and gradient is not None:
                    add(inputs[at], gradient)
            for value in outputs:
                gradients.pop(value, None)
        return [
            gradients.get(value) if is_wanted else None
            for value, is_wanted in zip(self.inputs, wanted, strict=True)
        ]
