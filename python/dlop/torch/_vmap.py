"""vmap: one call if the signature's `...` can hold the mapped dimension, and otherwise a loop."""

from collections.abc import Sequence
from typing import Any

import torch

from dlop._variadic import spread
from dlop.torch._primitive import MaybeTensor, Primitive
from dlop.torch._runtime import ArgumentError
from dlop.torch._shapes import infer


def _fold(
    primitive: Primitive, inputs: Sequence[Any], mapped: Sequence[bool], extras: Sequence[Any]
) -> list[MaybeTensor] | None:
    form = primitive.form(inputs)
    params = spread(form["inputs"], len(inputs))
    ranks = {  # of each input's `...`, without the mapped dimension
        at: tensor.dim() - mapped[at] - param["rank"]
        for at, (tensor, param) in enumerate(zip(inputs, params, strict=True))
        if tensor is not None and param["batched"]
    }
    # A random op always loops. Its backward may be unable to fold, and must draw the same numbers.
    if (
        primitive.is_random
        or any(is_mapped and ranks.get(at, -1) < 0 for at, is_mapped in enumerate(mapped))
        or any(not param["batched"] or param["data_dependent"] for param in form["outputs"])
    ):
        return None
    widest = max(ranks.values())
    aligned = [
        tensor[(slice(None), *[None] * (widest - ranks[at]))] if mapped[at] else tensor
        for at, tensor in enumerate(inputs)
    ]
    return primitive.call(aligned, extras)


def _stack(primitive: Primitive, position: int, entries: Sequence[Any]) -> MaybeTensor:
    if entries[0] is None:
        return None
    param = spread(primitive.forms[0]["outputs"], position + 1)[position]
    if entries[0].layout != torch.strided:
        raise ArgumentError(f"{primitive.name}: vmap cannot stack '{param['name']}', which is sparse")
    if param["data_dependent"] and any(entry.shape != entries[0].shape for entry in entries):
        raise ArgumentError(
            f"{primitive.name}: vmap cannot stack '{param['name']}', whose size differs from entry to entry"
        )
    return torch.stack(list(entries))


def vmap(primitive: Primitive, info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    inputs, extras = primitive.split(primitive.completed(arguments))
    input_dims, extra_dims = primitive.split([*in_dims, *[None] * (len(inputs) + len(extras))])
    inputs = [
        tensor if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(inputs, input_dims, strict=False)
    ]
    mapped = [dim is not None for dim in input_dims[: len(inputs)]]
    for tensor, is_mapped, param in zip(
        inputs, mapped, spread(primitive.forms[0]["inputs"], len(inputs)), strict=True
    ):
        if param["mut"] and tensor is not None and not is_mapped:
            raise ArgumentError(f"{primitive.name}: '{param['name']}' is written, so vmap must map it too")

    def run_entry(entry: int) -> list[MaybeTensor]:
        own = list(extras)
        if primitive.is_random and (dim := extra_dims[key := primitive.num_attributes]) is not None:
            own[key] = own[key].select(dim, entry).contiguous()
        return primitive.call(
            [each[entry] if is_mapped else each for each, is_mapped in zip(inputs, mapped, strict=True)], own
        )

    outputs = _fold(primitive, inputs, mapped, extras)
    if outputs is None and info.batch_size == 0:
        shapes = [
            None if each is None else each.shape[is_mapped:]
            for each, is_mapped in zip(inputs, mapped, strict=True)
        ]
        outputs = [
            each if each is None else each.expand(0, *each.shape)
            for each in infer(primitive, inputs, shapes, extras)
        ]
    elif outputs is None:
        by_output = zip(*map(run_entry, range(info.batch_size)), strict=True)
        outputs = [_stack(primitive, position, entries) for position, entries in enumerate(by_output)]
    return primitive.result(outputs), primitive.result([None if each is None else 0 for each in outputs])
