"""A call on a mesh: it is split along its axes, and each device runs the op on its own slices."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from dlop._core.rules import ONCE, SUMMED, WHOLE
from dlop.jax._call import Call, Tensors
from dlop.jax._ffi import custom_call, varying_axes

# For each of the call's axes that is split, by its index, the names of the mesh's axes.
Split = dict[int, tuple[str, ...]]


class _Tensor(NamedTuple):
    """An operand or a result, and its role on each of the call's axes."""

    shape: tuple[Any, ...]
    roles: list[int]

    @property
    def axes(self) -> list[int | None]:
        """For each dimension, the call's axis that it is."""
        return [self.roles.index(dim) if dim in self.roles else None for dim in range(len(self.shape))]

    def spec(self, split: Split) -> PartitionSpec:
        return PartitionSpec(*(None if axis is None else split.get(axis) for axis in self.axes))

    def names(self, role: int, split: Split) -> tuple[str, ...]:
        """The mesh's axes on which it has that role."""
        return _names({axis: names for axis, names in split.items() if self.roles[axis] == role})


def _names(split: Split) -> tuple[str, ...]:
    return tuple(name for names in split.values() for name in names)


def _batched(call: Call, inputs: Tensors) -> list[tuple[Any, int]]:
    """Each tensor that has `...`, with how many of its dimensions that is."""
    axes, outputs = call.axes(inputs), call.places(inputs)[1].params
    depths = axes.depths + [axes.batch_rank if param["batched"] else -1 for param in outputs]
    pairs = zip(inputs + call.result_types(inputs), depths, strict=False)
    return [(x, depth) for x, depth in pairs if x is not None and depth >= 0]


class _Plan:
    """How one call can be split. Its lists hold only the operands and results that are present."""

    def __init__(self, call: Call, inputs: Tensors, key: jax.Array | None) -> None:
        self.call = call
        self.present = [x is not None for x in (*inputs, key)]
        self.types = call.result_types(inputs)
        axes, written = call.axes(inputs).shards, call.written(inputs)

        def described(tensors: Tensors, roles: list[list[int]]) -> list[_Tensor]:
            present = [(at, x) for at, x in enumerate(tensors) if x is not None]
            return [_Tensor(x.shape, [each[at] for each in roles]) for at, x in present]

        self.operands = described((*inputs, key), [[*axis.inputs, WHOLE] for axis in axes])
        self.results = described(
            self.types, [axis.outputs + [axis.inputs[at] for at in written] for axis in axes]
        )
        self.splittable = range(len(axes))
        if call.padded:
            self.splittable = range(0)
        elif call.form["draws"]:
            # A shard draws what the whole call would only if its elements are one run of the call's.
            entries = {math.prod(x.shape[depth:]) for x, depth in _batched(call, inputs)}
            self.splittable = range(
                len(entries) == 1
                and [axis.name for axis in axes[:1]] == ["..."]
                and all(math.prod(x.shape[: max(x.roles[0], 0)]) == 1 for x in self.operands + self.results)
            )

    def split(self, shardings: Sequence[Any], mesh: Any) -> Split:
        """What the shardings of the operands, and perhaps the results, ask for. The first to ask wins."""
        split: Split = {}
        for tensor, sharding in zip(self.operands + self.results, shardings, strict=False):
            for axis, size, entry in zip(
                tensor.axes, tensor.shape, getattr(sharding, "spec", ()), strict=False
            ):
                names = entry if isinstance(entry, tuple) else () if entry is None else (entry,)
                if axis is None or axis in split or not names or set(names) & set(_names(split)):
                    continue
                if size % math.prod(mesh.shape[name] for name in names) == 0:
                    split[axis] = names
        return split

    def allowed(self, split: Split) -> Split:
        return {axis: names for axis, names in split.items() if axis in self.splittable}

    def run(self, split: Split, *operands: jax.Array) -> list[jax.Array]:
        """One shard's share of the call."""
        given = (
            jnp.where(jax.lax.axis_index(names) == 0, x, jnp.zeros_like(x))
            if (names := own.names(ONCE, split))
            else x
            for x, own in zip(operands, self.operands, strict=True)
        )
        *inputs, key = (next(given) if present else None for present in self.present)
        # A constant stays one only if every shard gets all of it.
        whole = [all(own.roles[axis] == WHOLE for axis in split) for own in self.operands]
        constants = tuple(each for each in self.call.constants if whole[sum(self.present[: each[0]])])
        call = dataclasses.replace(self.call, constants=constants)
        results = [x for x in _shard_call(call, tuple(inputs), key, _names(split)) if x is not None]
        return [
            jax.lax.psum(x, names) if (names := own.names(SUMMED, split)) else x
            for x, own in zip(results, self.results, strict=True)
        ]

    def spread_results(self, results: Sequence[jax.Array]) -> Tensors:
        given = iter(results)
        return tuple(None if t is None else next(given) for t in self.types)


def _shard_call(call: Call, inputs: Tensors, key: jax.Array | None, names: tuple[str, ...]) -> Tensors:
    """Each shard along the axes `names` takes the random numbers that follow those of the one before."""
    if not call.form["draws"] or not names:
        return custom_call(call, inputs, key)
    tensors = [x for x, _ in _batched(call, inputs)] or jax.tree.leaves(inputs + call.result_types(inputs))
    elements = max(x.size for x in tensors)
    # A kernel on a GPU takes `first` by value, so each shard has its own branch.
    shards = range(math.prod(jax.lax.axis_size(name) for name in names))
    branches = [functools.partial(custom_call, call, first=shard * elements) for shard in shards]
    results: Tensors = jax.lax.switch(jax.lax.axis_index(names), branches, inputs, key)
    return results


def _shardings(tensors: Sequence[_Tensor], split: Split, mesh: Any) -> list[NamedSharding]:
    return [NamedSharding(mesh, tensor.spec(split)) for tensor in tensors]


def _explicitly(plan: _Plan, operands: list[jax.Array], mesh: Any) -> list[jax.Array]:
    """For a mesh whose shardings are part of each array's type."""
    asked = plan.split([jax.typeof(x).sharding for x in operands], mesh)
    split = plan.allowed(asked)
    run = jax.shard_map(
        functools.partial(plan.run, split),
        mesh=mesh,
        in_specs=tuple(tensor.spec(split) for tensor in plan.operands),
        out_specs=[tensor.spec(split) for tensor in plan.results],
        check_vma=False,
    )
    results = run(*jax.sharding.reshard(operands, _shardings(plan.operands, split, mesh)))
    return list(jax.sharding.reshard(results, _shardings(plan.results, asked, mesh)))


def _automatically(plan: _Plan, operands: list[jax.Array]) -> list[jax.Array]:
    """For a mesh whose shardings the compiler chooses."""

    def partition(mesh: Any, given: Sequence[Any], wanted: Sequence[Any]) -> tuple[Any, ...]:
        split = plan.allowed(plan.split([x.sharding for x in (*given, *wanted)], mesh))
        results, operands = (_shardings(side, split, mesh) for side in (plan.results, plan.operands))
        return mesh, functools.partial(plan.run, split), results, tuple(operands)

    factors: list[Any] = [
        tuple(
            f"axis{axis}" if axis in plan.splittable else f"whole{at}_{dim}"
            for dim, axis in enumerate(x.axes)
        )
        for at, x in enumerate(plan.operands + plan.results)
    ]
    whole = tuple(name for each in factors for name in each if name.startswith("whole"))
    count = len(plan.operands)
    rule = SdyShardingRule(tuple(factors[:count]), tuple(factors[count:]), need_replication_factors=whole)
    run = custom_partitioning(lambda *operands: plan.run({}, *operands))
    run.def_partition(partition, sharding_rule=rule)
    results: list[jax.Array] = run(*operands)
    return results


def _mesh_of(operands: Sequence[jax.Array]) -> Any:
    """It is empty if they have none."""
    meshes = (jax.typeof(x).sharding.mesh for x in operands)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def sharded_call(call: Call, inputs: Tensors, key: jax.Array | None) -> Tensors:
    operands = [x for x in (*inputs, key) if x is not None]
    mesh = _mesh_of(operands)
    if mesh.manual_axes:
        # The caller's own shard_map: shards that share a key but not their data get different numbers.
        varying = frozenset().union(*map(varying_axes, operands)) - (
            frozenset() if key is None else varying_axes(key)
        )
        return _shard_call(call, inputs, key, tuple(name for name in mesh.manual_axes if name in varying))
    plan = _Plan(call, inputs, key)
    if plan.results and mesh.explicit_axes:
        return plan.spread_results(_explicitly(plan, operands, mesh))
    if plan.results and plan.splittable and jax.device_count() > 1:
        return plan.spread_results(_automatically(plan, operands))
    return custom_call(call, inputs, key)


def on_first_device(call: Call, inputs: Tensors, key: jax.Array | None, num_devices: int) -> None:
    """Runs a call that has no result once, on whole arrays. The compiler cannot place such a call itself."""
    mesh = _mesh_of(jax.tree.leaves((inputs, key)))
    if mesh.empty:
        mesh = jax.sharding.AbstractMesh((num_devices,), ("devices",))
    if mesh.explicit_axes:
        inputs, key = jax.sharding.reshard((inputs, key), NamedSharding(mesh, PartitionSpec()))

    # `first` is an operand, since the compiler takes apart a shard_map that has none.
    def if_first(first: jax.Array, inputs: Tensors, key: jax.Array | None) -> None:
        is_first = jax.lax.axis_index(mesh.axis_names) == first
        jax.lax.cond(is_first, lambda: jax.tree.leaves(custom_call(call, inputs, key)), list)

    jax.shard_map(if_first, mesh=mesh, in_specs=PartitionSpec(), out_specs=None, check_vma=False)(
        jnp.int32(0), inputs, key
    )
