"""DTensor. The entries of `...` are independent, so each rank runs the op on its own."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from dlop._variadic import spread
from dlop.torch._primitive import Primitive
from dlop.torch._runtime import ArgumentError

if TYPE_CHECKING:
    from dlop._native import Form, Param

# Shards' random elements are numbered this far apart, which no shard can span.
_SHARD_SPACING = 2**44


def _batch_rank(tensor: torch.Tensor, param: "Param") -> int:
    return max(tensor.dim() - param["rank"], 0) if param["batched"] else 0


def _choose_axes(
    form: "Form", given: Sequence[tuple[DTensor, "Param"]], batch: torch.Size, mesh_rank: int
) -> list[int | None]:
    """For each dimension of the mesh, the axis of `...` that stays sharded over it, counted from the end."""
    shardable = all(
        (param["batched"] or param["summed"]) and not param["data_dependent"] for param in form["outputs"]
    )
    written = [pair for pair in given if pair[1]["mut"]]

    def choose(mesh_dim: int) -> int | None:
        for tensor, param in written or given:
            placement, rank = tensor.placements[mesh_dim], _batch_rank(tensor, param)
            if type(placement) is Shard and placement.dim < rank:
                axis = placement.dim - rank
                if tensor.shape[placement.dim] == batch[axis]:
                    return axis
        return None

    return [choose(mesh_dim) if shardable else None for mesh_dim in range(mesh_rank)]


def _placements(
    tensor: torch.Tensor, param: "Param", batch: torch.Size, axes: Sequence[int | None], others: Placement
) -> list[Placement]:
    """`others` is for a tensor that lacks a sharded axis, or broadcasts along it."""
    rank = _batch_rank(tensor, param)
    return [
        Replicate()
        if axis is None
        else Shard(rank + axis)
        if rank >= -axis and tensor.shape[rank + axis] == batch[axis]
        else others
        for axis in axes
    ]


def _shard_key(key: torch.Tensor, mesh: Any, axes: Sequence[int | None]) -> tuple[torch.Tensor, int]:
    """A key that replicas share even if their seeds differ, and the number of this shard's first element."""
    shard = 0
    for mesh_dim, axis in enumerate(axes):
        if axis is None:
            key = collectives.broadcast(key, 0, (mesh, mesh_dim)).clone()  # which waits for it
        else:
            shard = shard * mesh.size(mesh_dim) + mesh.get_local_rank(mesh_dim)
    return key, shard * _SHARD_SPACING


def call_sharded(primitive: Primitive, *arguments: Any) -> Any:
    inputs, extras = primitive.split(primitive.completed(arguments))
    form = primitive.form(inputs)
    params = spread(form["inputs"], len(inputs))
    given = [(tensor, param) for tensor, param in zip(inputs, params, strict=True) if tensor is not None]
    mesh = next(tensor.device_mesh for tensor, _ in given if isinstance(tensor, DTensor))
    for tensor, param in given:
        if not isinstance(tensor, DTensor) or tensor.device_mesh != mesh:
            raise ArgumentError(
                f"{primitive.name}: '{param['name']}' must be a DTensor on {mesh}, as another input is"
            )
    shapes = [tensor.shape[: _batch_rank(tensor, param)] for tensor, param in given]
    try:
        batch = torch.broadcast_shapes(*shapes)  # type: ignore[no-untyped-call]
    except RuntimeError:
        raise ArgumentError(
            f"{primitive.name}: the inputs' '...' must broadcast; got {[list(shape) for shape in shapes]}"
        ) from None
    axes = _choose_axes(form, given, batch, mesh.ndim)

    def to_local(tensor: DTensor, param: "Param") -> torch.Tensor:
        placements = _placements(tensor, param, batch, axes, Replicate())
        if list(tensor.placements) != placements:
            if param["mut"]:
                raise ArgumentError(
                    f"{primitive.name}: '{param['name']}' is written, so it must be placed as {placements}; "
                    f"got {list(tensor.placements)}"
                )
            tensor = tensor.redistribute(placements=placements)
        if param["mut"]:
            if any(
                axis is not None and place.is_replicate()
                for axis, place in zip(axes, placements, strict=True)
            ):
                raise ArgumentError(
                    f"{primitive.name}: '{param['name']}' is written, so it must be sharded as '...' is"
                )
            torch.autograd.graph.increment_version(tensor)
        # What every shard reads gets a part of its gradient from each.
        return tensor.to_local(grad_placements=_placements(tensor, param, batch, axes, Partial()))

    def from_local(local: torch.Tensor, param: "Param") -> DTensor:
        shape = torch.Size((*batch, *local.shape[len(batch) :])) if param["batched"] else local.shape
        placements = [
            Replicate() if axis is None else Shard(len(batch) + axis) if param["batched"] else Partial()
            for axis in axes
        ]
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return DTensor.from_local(local, mesh, placements, shape=shape, stride=strides)

    shards = [
        None if tensor is None else to_local(tensor, param)
        for tensor, param in zip(inputs, params, strict=True)
    ]
    if primitive.is_random:
        at = primitive.num_attributes
        extras[at], first = _shard_key(extras[at], mesh, axes)
        extras[at + 1] += first
    outputs = primitive.call(shards, extras)
    pairs = zip(outputs, spread(form["outputs"], len(outputs)), strict=True)
    return primitive.result([None if local is None else from_local(local, param) for local, param in pairs])
