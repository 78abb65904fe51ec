"""The kernels for the dispatch keys of autograd and of version counters, in full.

bridges/torch/autograd.h serves calls on ordinary tensors without coming here.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from dlop._core import rules
from dlop.torch import _private
from dlop.torch._backward import refused
from dlop.torch._primitive import MaybeTensor, Primitive
from dlop.torch._runtime import ArgumentError, Error, below_autograd, below_version_counters


class Overwritten(_private.Node):  # type: ignore[misc]
    """No backward takes the gradient of what an op wrote to a `mut` input."""

    @staticmethod
    def forward(ctx: Any, message: str, written: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(written)
        ctx.message, ctx.shapes = message, [tensor.shape for tensor in (written, *others)]
        return written

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[MaybeTensor, ...]:
        pairs = zip(ctx.shapes, ctx.needs_input_grad[1:], strict=True)
        return None, *(refused(grads, shape, ctx.message) if needed else None for shape, needed in pairs)


def is_dual(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _written(primitive: Primitive, inputs: Sequence[MaybeTensor]) -> dict[int, tuple[torch.Tensor, str]]:
    pairs = enumerate(zip(inputs, primitive.places(inputs)[0].params, strict=True))
    return {
        at: (tensor, param["name"]) for at, (tensor, param) in pairs if param["mut"] and tensor is not None
    }


def differentiate(primitive: Primitive, record: Callable[..., Any], *arguments: Any) -> Any:
    inputs, extras = primitive.split(primitive.completed(arguments))
    present = [tensor for tensor in inputs if tensor is not None]
    if (dtensor := getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)) is not None and any(
        isinstance(tensor, dtensor) for tensor in present
    ):
        from dlop.torch._sharding import call_sharded

        return call_sharded(primitive, *arguments)
    if any(map(is_dual, present)):
        raise Error(
            f"{primitive.name}: has no forward-mode derivative, since a plugin defines only a backward"
        )

    tracked = [tensor for tensor in present if tensor.requires_grad and torch.is_grad_enabled()]
    written = _written(primitive, inputs) if tracked else {}
    form = primitive.form(inputs)
    before = list(inputs)
    for at, (tensor, name) in written.items():
        if _private.is_leaf_or_its_view(tensor):
            raise ArgumentError(
                f"{primitive.name}: '{name}' is written, so it cannot be a leaf that requires grad; "
                "use torch.no_grad(), as an optimiser does"
            )
        sources = rules.Wiring(primitive.handle, primitive.form_index(inputs), len(inputs)).sources
        if any((role, position) == ("input", at) for role, position, _ in sources):
            before[at] = tensor.clone()

    with below_autograd(), torch.DisableTorchFunction():
        outputs = primitive.call(inputs, extras)
    if not tracked:
        return primitive.result(inputs, outputs)
    with _private.in_one_level():
        outputs = record(tuple(outputs), *before, *extras) if outputs else outputs
        for tensor, name in written.values():
            # With a backward, what is written and needs no gradient is state, as running statistics are.
            if tensor.requires_grad or (form["backward"] is None and tensor.is_floating_point()):
                message = f"{primitive.name}: cannot differentiate through what it wrote to '{name}'"
                Overwritten.apply(message, tensor, *(other for other in tracked if other is not tensor))
    return primitive.result(inputs, outputs)


def bump_versions(primitive: Primitive, *arguments: Any) -> Any:
    inputs, extras = primitive.split(primitive.completed(arguments))
    written = [tensor for tensor, _ in _written(primitive, inputs).values()]
    try:
        with below_version_counters(), torch.DisableTorchFunction():
            return primitive.call_gathered(inputs, extras)
    except ArgumentError:
        written = []  # a refused call writes nothing, but one that fails later may have
        raise
    finally:
        torch.autograd.graph.increment_version(written)
