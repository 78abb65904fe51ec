"""The kernels for the dispatch keys of autograd and of version counters, in full.

bridges/torch/autograd.h serves calls on ordinary tensors without coming here.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dlop._core import rules
from dlop.torch import _private
from dlop.torch._backward import Writes, refused
from dlop.torch._numbers import check_number
from dlop.torch._primitive import MaybeTensor, Primitive
from dlop.torch._runtime import ArgumentError, below_autograd, below_version_counters, refuse_leaf
from dlop.torch._tangents import is_dual, push_forward, record_duals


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


def _written(primitive: Primitive, inputs: Sequence[MaybeTensor]) -> dict[int, tuple[torch.Tensor, str]]:
    pairs = enumerate(zip(inputs, primitive.places(inputs)[0].params, strict=True))
    return {
        at: (tensor, param["name"]) for at, (tensor, param) in pairs if param["mut"] and tensor is not None
    }


def differentiate(primitive: Primitive, record: Callable[..., Any], *arguments: Any) -> Any:
    inputs, extras = primitive.split(primitive.completed(arguments))
    for at, kind in primitive.changing.items():  # a transform may have hidden a gradient from the caller
        check_number(primitive.name, primitive.forms[0]["attributes"][at]["name"], kind, extras[at])
    present = [tensor for tensor in inputs if tensor is not None]
    if (dtensor := getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)) is not None and any(
        isinstance(tensor, dtensor) for tensor in present
    ):
        from dlop.torch._sharding import call_sharded

        return call_sharded(primitive, *arguments)
    is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in present)
    if any(map(is_dual, present)):
        duals = push_forward(primitive, inputs, extras)
        return primitive.result(
            inputs, record_duals(primitive, record, inputs, extras, duals) if is_tracked else duals
        )
    if is_tracked and primitive.mutates:
        return primitive.result(inputs, _write_and_record(primitive, record, inputs, extras))
    with below_autograd(), torch.DisableTorchFunction():
        outputs = primitive.call(inputs, extras)
    if is_tracked and outputs:
        with _private.in_one_level():
            outputs = record(tuple(outputs), *inputs, *extras)
    return primitive.result(inputs, outputs)


def _write_and_record(
    primitive: Primitive, record: Callable[..., Any], inputs: Sequence[MaybeTensor], extras: Sequence[Any]
) -> list[MaybeTensor]:
    written, form = _written(primitive, inputs), primitive.form(inputs)
    for tensor, name in written.values():
        refuse_leaf(primitive.name, name, tensor)
    wiring = rules.Wiring(primitive.handle, primitive.form_index(inputs), len(inputs))
    counted = len(primitive.places(inputs)[1].params)
    followed = {
        at: written[at][0]
        for result, at in enumerate(wiring.written, counted)
        if at in written
        and form["backward"]
        and wiring.fate(result) == "taken"
        and _is_inexact(written[at][0])
    }
    # A node can write a view only if that is its first input and its only result.
    first = next(at for at, tensor in enumerate(inputs) if tensor is not None)
    is_alone = [*followed] == [first] and not form["outputs"]
    views = {} if is_alone else {at: each for at, each in followed.items() if _private.may_be_view(each)}
    inputs = [views[at].clone() if at in views else tensor for at, tensor in enumerate(inputs)]
    before = {
        at: written[at][0].clone() for role, at, _ in wiring.sources if role == "input" and at in written
    }
    tracked = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]

    with below_autograd(), torch.DisableTorchFunction():
        outputs = primitive.call(inputs, extras)
    with _private.in_one_level():
        if outputs or followed:
            outputs = list(record(Writes(tuple(outputs), [*followed], before), *inputs, *extras))[
                : len(outputs)
            ]
        for at, (tensor, name) in written.items():
            # With a backward, what is written and needs no gradient is state, as running statistics are.
            if at not in followed and (
                tensor.requires_grad or (not form["backward"] and _is_inexact(tensor))
            ):
                message = f"{primitive.name}: cannot differentiate through what it wrote to '{name}'"
                Overwritten.apply(message, tensor, *(other for other in tracked if other is not tensor))
    for at, view in views.items():
        view.copy_(inputs[at])  # type: ignore[arg-type]
    return outputs


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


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
