"""vmap: one call where src/rules/axes.h allows that, and otherwise a loop."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from dlop.torch import _shapes
from dlop.torch._primitive import MaybeTensor, Primitive
from dlop.torch._runtime import ArgumentError

if TYPE_CHECKING:
    from dlop._native import Param


def _stack(name: str, param: "Param", entries: Sequence[Any]) -> MaybeTensor:
    if entries[0] is None:
        return None
    if entries[0].layout != torch.strided:
        raise ArgumentError(f"{name}: vmap cannot stack '{param['name']}', which is sparse")
    if param["data_dependent"] and any(entry.shape != entries[0].shape for entry in entries):
        raise ArgumentError(
            f"{name}: vmap cannot stack '{param['name']}', whose size differs from entry to entry"
        )
    return torch.stack(list(entries))


def vmap(primitive: Primitive, info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    inputs, extras = primitive.split(primitive.completed(arguments))
    input_dims, extra_dims = primitive.split([*in_dims, *[None] * (len(inputs) + len(extras))])
    inputs = [
        each if dim is None else each.movedim(dim, 0) for each, dim in zip(inputs, input_dims, strict=True)
    ]
    mapped = [dim is not None for dim in input_dims]
    for tensor, is_mapped, param in zip(inputs, mapped, primitive.places(inputs)[0].params, strict=True):
        if param["mut"] and tensor is not None and not is_mapped:
            raise ArgumentError(f"{primitive.name}: '{param['name']}' is written, so vmap must map it too")
    shapes = [None if each is None else each.shape[own:] for each, own in zip(inputs, mapped, strict=True)]
    axes = _shapes.axes(primitive, inputs, shapes, extras, mapped)

    def run_entry(entry: int) -> list[MaybeTensor]:
        own = [
            each.select(dim, entry).contiguous() if isinstance(dim, int) else each
            for each, dim in zip(extras, extra_dims, strict=False)
        ]
        return primitive.call(
            [each[entry] if is_mapped else each for each, is_mapped in zip(inputs, mapped, strict=True)], own
        )

    if axes.folds and not any(isinstance(dim, int) for dim in extra_dims):
        aligned = [
            each[(slice(None), *[None] * (axes.batch_rank - depth))] if is_mapped else each
            for each, is_mapped, depth in zip(inputs, mapped, axes.depths, strict=True)
        ]
        outputs = primitive.call(aligned, extras)
    elif info.batch_size == 0:
        entry = _shapes.infer(primitive, inputs, shapes, extras)
        outputs = [each if each is None else each.expand(0, *each.shape) for each in entry]
    else:
        by_output = list(zip(*map(run_entry, range(info.batch_size)), strict=True))
        params = primitive.places(inputs, by_output)[1].params
        outputs = [_stack(primitive.name, *pair) for pair in zip(params, by_output, strict=True)]
    dims = [None if each is None else 0 for each in outputs]
    return primitive.result(inputs, outputs), primitive.result(inputs, dims)
