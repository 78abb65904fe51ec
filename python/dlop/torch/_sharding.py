"""DTensor: each rank runs the op on its own slices, along the axes of src/rules/axes.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from dlop._core.rules import ONCE, SUMMED, WHOLE, Axis
from dlop.torch import _shapes
from dlop.torch._primitive import Primitive
from dlop.torch._runtime import ArgumentError, refuse_leaf

# Shards' random elements are numbered this far apart, which no shard can span.
_SHARD_SPACING = 2**44


class _Zeros(torch.autograd.Function):
    """What other ranks get for an input that counts once. It is added to a sum, so each has its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> torch.Tensor:
        return grads[0]


def _choose(axes: Sequence[Axis], deciding: dict[int, DTensor], mesh_dim: int) -> Axis | None:
    """The axis that stays sharded over one dimension of the mesh: the first along which an input is."""
    for at, tensor in deciding.items():
        placement = tensor.placements[mesh_dim]
        for axis in axes:
            if type(placement) is Shard and placement.dim == axis.inputs[at]:
                return axis
    return None


def _placements(roles: Sequence[int | None], partial_role: int | None = None) -> list[Placement]:
    """A role is None on a dimension of the mesh over which the call is not split."""
    return [
        Replicate()
        if role is None
        else Shard(role)
        if role >= 0
        else Partial()
        if role == partial_role
        else Replicate()
        for role in roles
    ]


def _shard_key(key: torch.Tensor, mesh: Any, chosen: Sequence[Axis | None]) -> tuple[torch.Tensor, int]:
    """A key that replicas share even if their seeds differ, and the number of this shard's first element."""
    shard = 0
    shared: list[Placement] = [Replicate()] * mesh.ndim
    for mesh_dim, axis in enumerate(chosen):
        if axis is None:
            shared[mesh_dim] = Partial()
            key = key * (mesh.get_local_rank(mesh_dim) == 0)
        else:
            shard = shard * mesh.size(mesh_dim) + mesh.get_local_rank(mesh_dim)
    return DTensor.from_local(key, mesh, shared).full_tensor().clone(), shard * _SHARD_SPACING


def call_sharded(primitive: Primitive, *arguments: Any) -> Any:
    inputs, extras = primitive.split(primitive.completed(arguments))
    params = primitive.places(inputs)[0].params
    given = {at: tensor for at, tensor in enumerate(inputs) if tensor is not None}
    mesh = next(tensor.device_mesh for tensor in given.values() if isinstance(tensor, DTensor))
    for at, tensor in given.items():
        if not isinstance(tensor, DTensor) or tensor.device_mesh != mesh:
            raise ArgumentError(
                f"{primitive.name}: '{params[at]['name']}' must be a DTensor on {mesh}, as another input is"
            )
    axes = _shapes.axes(primitive, inputs, _shapes.shapes_of(inputs), extras).shards
    written = {at: tensor for at, tensor in given.items() if params[at]["mut"]}
    chosen = [_choose(axes, written or given, mesh_dim) for mesh_dim in range(mesh.ndim)]
    # Autograd cannot follow a write to a DTensor's local part, so the op then writes a copy of it.
    is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given.values())
    copied = written if is_tracked else {}
    for at, tensor in copied.items():
        refuse_leaf(primitive.name, params[at]["name"], tensor)

    def to_local(at: int, tensor: DTensor) -> torch.Tensor:
        roles = [None if axis is None else axis.inputs[at] for axis in chosen]
        if list(tensor.placements) != (placements := _placements(roles)):
            if at in written:
                raise ArgumentError(
                    f"{primitive.name}: '{params[at]['name']}' is written, so it must be placed as "
                    f"{placements}; got {list(tensor.placements)}"
                )
            tensor = tensor.redistribute(placements=placements)
        if at in written:
            torch.autograd.graph.increment_version(tensor)
        # What every slice reads gets a part of its gradient from each.
        local = tensor.to_local(grad_placements=_placements(roles, WHOLE))
        is_elsewhere = any(role == ONCE and mesh.get_local_rank(dim) for dim, role in enumerate(roles))
        return _Zeros.apply(local) if is_elsewhere else local.clone() if at in copied else local

    def from_local(at: int, local: torch.Tensor) -> DTensor:
        shape = list(local.shape)
        for axis in chosen:
            if axis is not None and axis.outputs[at] >= 0:
                sizes = (inputs[source].shape[dim] for source, dim in enumerate(axis.inputs) if dim >= 0)
                shape[axis.outputs[at]] = next(sizes)
        placements = _placements([None if axis is None else axis.outputs[at] for axis in chosen], SUMMED)
        strides, step = [0] * len(shape), 1
        inward = [0] * len(shape) if local.is_contiguous() else local.stride()
        for dim in sorted(range(len(shape)), key=lambda dim: (inward[dim], -dim)):
            strides[dim], step = step, step * shape[dim]
        return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))

    shards = [None if tensor is None else to_local(at, tensor) for at, tensor in enumerate(inputs)]
    if primitive.is_random:
        at = primitive.num_attributes
        extras[at], first = _shard_key(extras[at], mesh, chosen)
        extras[at + 1] += first
    outputs = enumerate(primitive.call(shards, extras))
    for at, tensor in copied.items():
        layout: dict[str, Any] = {"shape": tensor.shape, "stride": tensor.stride()}
        tensor.copy_(DTensor.from_local(shards[at], mesh, tensor.placements, **layout))  # type: ignore[arg-type]
    return primitive.result(
        inputs, [None if local is None else from_local(at, local) for at, local in outputs]
    )
