"""Neighbouring modules as one step, which runs fused if it can, and otherwise remembers why not."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch

from dlop._core.errors import ArgumentError, Error
from dlop.nn._steps import bodies, obstacles
from dlop.nn._steps.fused import Fused
from dlop.nn._steps.obstacles import DISPATCH_MODE, FUNCTION_MODE, TANGENT, has_saved_tensors_hooks
from dlop.nn._steps.stage import Pipelines, Stage, draw_key, one_by_one, only_view


class Step:
    """It holds no module, so that a model is freed as soon as it is dropped.

    Its inputs are the chain's, and then each stage's other tensors. It gives `(y, *extra_outputs)`.
    """

    def __init__(self, stages: tuple[Stage, ...], fuse: bool, before: "Step | None" = None) -> None:
        """`before` is the step that had this place until a module was edited."""
        self._pipelines: Pipelines = before._pipelines if before and len(before._pipelines) < 64 else {}
        self.stages, self._fuse, self._fused = stages, fuse, Fused(stages, fuse, self._pipelines)
        self._is_random = any(stage.is_random for stage in stages)
        self._only_views = only_view(stages)
        self._why_unfused = ""  # in the latest call
        self._why_not_under_hooks = ""

    def __call__(self, inputs: list[Any], key: Any = None) -> Sequence[Any]:
        if self._only_views:
            return self._unfused(inputs, None, "")
        why = obstacles.in_call(inputs)
        # A checkpoint's second run has lost these two, and must still save what the first did.
        if (self._why_not_under_hooks or why in (FUNCTION_MODE, TANGENT)) and has_saved_tensors_hooks():
            why = self._why_not_under_hooks = self._why_not_under_hooks or why
        self._why_unfused = why
        if why:
            return self._unfused(inputs, None, why)
        if self._is_random and key is None:
            key = draw_key(inputs[0].device)
        try:
            return self._fused.run(inputs, key)
        except ArgumentError as refusal:
            self._why_unfused = f"it was refused: {refusal}"
            try:
                return self._unfused(inputs, key, self._why_unfused)
            except (RuntimeError, IndexError) as error:
                # PyTorch takes more dtypes and shapes. If it refuses too, an op's own refusal says more.
                raise (refusal if isinstance(refusal, RuntimeError) else error) from None

    @functools.cached_property
    def _parts(self) -> list["Step"]:
        return [Step((stage,), self._fuse) for stage in self.stages]

    def _unfused(self, inputs: list[Any], key: Any, why: str) -> Sequence[Any]:
        if len(self.stages) != 1:
            return one_by_one(self.stages, inputs, lambda index, own: self._parts[index](own, key))
        (stage,) = self.stages
        # A mode may be active in only one of a checkpoint's two runs. That run must then draw the same random
        # numbers as a fused one, and save the same tensors.
        if why in (DISPATCH_MODE, FUNCTION_MODE) and stage.is_random:
            key = draw_key(inputs[0].device)
        if why == DISPATCH_MODE and not stage.is_built_in("add_in_place") and _is_saved_by_hooks(inputs):
            with contextlib.suppress(ArgumentError):
                return self._fused.run(inputs, key, op_by_op=True)
        return bodies.forward(stage, inputs, key)

    def plan(self, owned: Sequence[Any], like: torch.Tensor) -> str:
        """The calls of the latest pass in each direction.

        Before any, it plans for the inputs `owned`, where None stands for one like `like` that requires grad.
        """
        if self._only_views:
            return "nothing to run\n"
        why, text = self._why_unfused, ""
        inputs = [like if each is None else each for each in owned]
        if not why and self._fused.latest is not None:
            pipeline, backward = self._fused.latest
            text = pipeline.plan(None)[0]
            if backward is not None and backward.why_unfused:
                text += f"  (the latest backward was not fused, since {backward.why_unfused})\n"
        elif not (why := why or obstacles.in_call(inputs)):
            try:
                text = self._fused.plan_ahead(inputs, [each is None or each.requires_grad for each in owned])
            except Error as refusal:
                why = f"it would be refused: {refusal}"
        if why:
            return f"not fused, since {why}\n"
        return text if self._fuse else f"{text}(each op runs as it is, since `fuse` is false)\n"


def _is_saved_by_hooks(inputs: list[Any]) -> bool:
    return (
        torch.is_grad_enabled() and any(each.requires_grad for each in inputs) and has_saved_tensors_hooks()
    )
