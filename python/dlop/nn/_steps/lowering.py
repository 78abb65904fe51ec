"""Turns the stages of modules into those of a pipeline, for the dtypes and the precision of a call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dlop._core import dtypes, rules
from dlop._core.errors import ArgumentError
from dlop.nn._steps.precision import Precision
from dlop.nn._steps.stage import Stage


class Lowered(NamedTuple):
    """What must be done to a pipeline's inputs and outputs. torch.compile traces the methods."""

    casts: tuple[tuple[int, torch.dtype], ...]  # the inputs that autocast converts beforehand
    written: tuple[tuple[int, int], ...]  # each input that takes a sum, and the output that holds that sum
    shown: tuple[int, ...]  # the outputs that the caller gets
    reach: tuple[int, ...]  # for each extra output, how many inputs come before it

    def cast(self, inputs: Sequence[Any]) -> list[Any]:
        converted = list(inputs)
        for at, dtype in self.casts:
            converted[at] = inputs[at].to(dtype)
        return converted

    def constants(self, inputs: Sequence[Any]) -> list[int]:
        """The extra outputs that leave the chain before anything that requires grad has joined it."""
        untracked = 0
        while untracked < len(inputs) and not inputs[untracked].requires_grad:
            untracked += 1
        return [at for at, reach in enumerate(self.reach, 1) if reach <= untracked]

    def copy_sums(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The outputs of a step that was lowered to write nothing, once the writes are done."""
        results = list(outputs)
        for target, holder in self.written:
            if results[holder].shape != inputs[target].shape:
                inputs[target].add_(results[holder])  # for PyTorch's own refusal, which writes nothing
            results[holder] = inputs[target].copy_(results[holder])
        return results


def _autocast(stage: Stage, given: list[str | None], lower: str, device: str) -> list[str | None]:
    """The op's signature decides, but for two cases in which dlop.nn follows PyTorch's modules."""
    if "f64" not in given and stage.is_built_in("bias"):
        return [given[0]] * 2  # as the bias of a Linear
    if "f64" not in given and stage.is_built_in("layer_norm", "rms_norm") and device == "cuda":
        return [name and "f32" for name in given]
    return rules.autocast(stage.find()._handle, 0, given, lower)


def _output_dtype(stage: Stage, given: str | None) -> str | None:
    """None if the signature does not tie it to the first input's, or fix it."""
    form = stage.find()._forms[0]
    output = next(param for param in form["outputs"] if not param["saved"])
    if len(output["dtypes"]) == 1:
        return output["dtypes"][0]
    variable = output["type_variable"]
    return given if variable is not None and variable == form["inputs"][0]["type_variable"] else None


def lower(
    source: Sequence[Stage], types: Sequence[torch.dtype], precision: Precision, in_place: bool
) -> tuple[tuple[Stage, ...], Lowered]:
    """Unless `in_place`, the stages write no input, and `copy_sums` must follow."""
    stages: list[Stage] = []
    casts: list[tuple[int, torch.dtype]] = []
    written: list[tuple[int, int]] = []
    shown = [0]
    reach: list[int] = []
    dtype: str | None
    dtype, *rest = map(dtypes.name_of, types)
    for stage in source:
        joined = len(types) - len(rest)
        if written and written[-1][1] == 0:
            # Autograd wants every tensor that a node writes among its outputs.
            stages.append(Stage("make_extra_output"))
            reach.append(joined)
            written[-1] = written[-1][0], len(reach)

        given = stage.take(dtype, rest)
        attributes = dict(stage.attributes)
        needs_eps = stage.is_built_in("rms_norm") and attributes["eps"] is None
        if dtype is None and (precision.autocast or needs_eps):
            cause = "autocast" if precision.autocast else "RMSNorm"
            raise ArgumentError(
                f"{cause} needs the dtype that {stages[-1].op} gives, which only a call can tell"
            )
        if needs_eps:
            attributes["eps"] = torch.finfo(torch.float64 if dtype == "f64" else torch.float32).eps
            stage = stage._replace(attributes=tuple(attributes.items()))
        if precision.fp8 and stage.is_built_in("linear"):
            stage = stage._replace(op="linear_fp8")
        if precision.autocast:
            targets = _autocast(stage, given, dtypes.name_of(precision.autocast), precision.device)
            if targets[0] != dtype:
                stages.append(Stage("cast", (("source", dtype), ("target", targets[0]))))
                dtype = targets[0]
            operands = enumerate(filter(None, targets[1:]), joined)
            casts += [
                (at, dtypes.to_torch(name)) for at, name in operands if name != dtypes.name_of(types[at])
            ]
        if stage.is_built_in("add_in_place"):
            written.append((joined, 0))
            stage = stage if in_place else stage._replace(op="add")

        stages.append(stage)
        shown += range(1 + len(reach), 1 + len(reach) + stage.extra_outputs)
        reach += [len(types) - len(rest)] * stage.extra_outputs
        dtype = _output_dtype(stage, dtype)
    return tuple(stages), Lowered(tuple(casts), tuple(written), tuple(shown), tuple(reach))
