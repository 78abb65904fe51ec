"""A fused step's node in the autograd graph."""

import functools
import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch

from dlop.torch._private import Node
from dlop.torch._runtime import Error


def _holders(gradients: Sequence[Any], at: int) -> tuple[int, ...] | None:
    """How many hold a gradient and its memory, from Python and from C++; and whether that is PyTorch's."""
    gradient = gradients[at]
    if type(gradient) is not torch.Tensor or not torch._C._has_storage(gradient):
        return None
    storage = gradient.untyped_storage()
    sharers = sys.getrefcount(storage), torch._C._storage_Use_Count(storage._cdata)
    return sys.getrefcount(gradient), gradient._use_count(), *sharers, storage.resizable()


@functools.cache
def _sole_holders() -> object:
    """What `_holders` says of a gradient that only the engine has, which differs between versions."""
    seen = []

    class Probe(Node):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> None:
            seen.append(_holders(gradients, 0))

    def probe() -> None:
        leaf = torch.ones(2, device="cpu", requires_grad=True)
        (Probe.apply(leaf) * 2).sum().backward()  # type: ignore[attr-defined]

    # A new thread has none of the caller's modes and hooks, which may hold tensors too.
    thread = threading.Thread(target=probe)
    thread.start()
    thread.join()
    return seen[0] if seen and seen[0] else "unknown"


class _SecondDerivative(torch.autograd.Function):
    """It takes all that a gradient depends on, since the engine skips a node that leads to nothing wanted."""

    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *sources: torch.Tensor | None) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise Error("Sequential: a fused step has no second derivative")


class Sequential(Node):
    """Adds a step that has run to the graph. PyTorch names the node after this class."""

    @staticmethod
    def forward(ctx: Any, step: tuple[Any, ...], *inputs: torch.Tensor) -> Any:
        ctx.pipeline, ctx.tape, outputs, hidden, ctx.to_save, written, constants = step
        ctx.num_outputs = len(outputs)
        ctx.materialize_grads = False
        if written:
            ctx.dirty_tensors = written
        if constants:
            ctx.non_differentiable = tuple(constants.values())
        return outputs + hidden

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        saved = list(ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()
        sources = (*gradients, *saved) if torch.is_grad_enabled() else ()
        donated = []
        # Compiled autograd rewrites this function, and with it the counts of references.
        if not sources and not torch.compiler.is_compiling():
            sole = _sole_holders()
            donated = [_holders(gradients, at) == sole for at in range(ctx.num_outputs)]
        gradients = gradients[: ctx.num_outputs]
        results = ctx.pipeline.backward(ctx.tape, gradients, donated, saved)
        if results is None:
            plain = tuple(each if each is None else each.to_dense().clone() for each in gradients)
            results = ctx.pipeline.backward(ctx.tape, plain, (), saved)
        if results is None:
            raise Error("Sequential: the gradients of a fused step must be plain tensors, and not batched")
        if sources:
            refuse = _SecondDerivative.apply
            results = [each if each is None else refuse(each.detach(), *sources) for each in results]
        return None, *results
