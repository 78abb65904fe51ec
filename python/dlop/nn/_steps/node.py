"""A step's node in the autograd graph."""

from collections.abc import Sequence
from typing import Any

import torch

from dlop import _torch_bridge
from dlop._core import shapes
from dlop.nn._steps import obstacles
from dlop.nn._steps.unfused import Graph
from dlop.torch import _private


class Backward:
    """What a pipeline's backward needs, for one set of wanted gradients."""

    def __init__(self, graph: Graph, pipeline: _torch_bridge.Pipeline, tape: _torch_bridge.Tape) -> None:
        self.graph, self.pipeline, self.wanted = graph, pipeline, tape.wanted
        self.saved = pipeline.plan(tape)[1]
        self.kept = graph.kept(self.wanted, self.saved)
        places = [at for _, at in self.kept]
        self.places_in_kept = [places.index(at) for at in range(len(self.saved))]
        self.why_unfused = ""  # in the latest pass

    def obstacle(self, gradients: Sequence[Any]) -> str:
        """`gradients` are those of the outputs, and then of any saved tensors."""
        if torch.is_grad_enabled():
            return "it is to be differentiated, with create_graph=True"
        if any(each is not None for each in gradients[len(self.graph.outputs) :]):
            return "it is part of a second derivative"
        if all(gradients[at] is None for at in self.graph.last_outputs):
            return "the loss does not use the first output"
        given = [each for each in gradients if each is not None]
        return (
            ""
            if _torch_bridge.are_ordinary(given) and not _torch_bridge.is_watched()
            else obstacles.in_call(given)
        )


class Sequential(_private.Node):  # type: ignore[misc]
    """Adds a step that has run to the graph. PyTorch names the node after this class.

    A second derivative runs through the saved tensors. So those that the step made are outputs of the node
    too, though the caller never sees them.
    """

    @staticmethod
    def forward(ctx: Any, step: tuple[Any, ...], *inputs: torch.Tensor) -> Any:
        ctx.plan, ctx.tape, ctx.key, outputs, saved, written, constants = step
        known = {id(None), *map(id, inputs), *map(id, outputs)}
        ctx.hidden = [at for at, tensor in enumerate(saved) if id(tensor) not in known]
        ctx.save_for_backward(*[saved[at] for _, at in ctx.plan.kept])
        ctx.set_materialize_grads(False)
        if written:
            ctx.mark_dirty(*written)
        if constants:
            ctx.mark_non_differentiable(*constants)
        return *outputs, *[saved[at] for at in ctx.hidden]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        plan: Backward = ctx.plan
        graph, kept = plan.graph, ctx.saved_tensors
        plan.why_unfused = why = plan.obstacle(gradients)
        if why:
            types = graph.types(ctx.tape.types, shapes.Algebra())
            tensors = {value: tensor for (value, _), tensor in zip(plan.kept, kept, strict=True)}
            given = zip([*graph.outputs, *(plan.saved[at] for at in ctx.hidden)], gradients, strict=True)
            return None, *graph.backward(types, plan.wanted, tensors, list(given), ctx.key)
        # The list must be the only holder, so that the step can free each tensor after its last use.
        saved = [kept[at] for at in plan.places_in_kept]
        del kept
        _private.release_saved_tensors(ctx)
        return None, *plan.pipeline.backward(ctx.tape, gradients[: len(graph.outputs)], ctx.key, saved)
