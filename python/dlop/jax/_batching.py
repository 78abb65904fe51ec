"""A call under vmap: one call with a longer `...`, or else a loop."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from dlop.jax._call import Call, Tensors
from dlop.jax._primitive import bind


def batch_rule(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call, in_tree: Any, **_: Any
) -> tuple[list[jax.Array], list[int]]:
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    inputs, key = in_tree.unflatten(moved)
    mapped, key_is_mapped = in_tree.unflatten([axis is not None for axis in axes])
    entries = tuple(
        jax.ShapeDtypeStruct(x.shape[1:], x.dtype) if own else x
        for x, own in zip(inputs, mapped, strict=True)
    )
    found = call.axes(entries, [bool(own) for own in mapped])
    if found.folds and not key_is_mapped and not call.padded:
        # The mapped axis goes before all the dimensions of `...`. Unmapped inputs broadcast along it.
        folded = (
            jnp.expand_dims(x, range(1, 1 + found.batch_rank - depth)) if own else x
            for x, depth, own in zip(inputs, found.depths, mapped, strict=True)
        )
        results = bind(call, tuple(folded), key)
    else:
        results = _looped(call, (*inputs, key), (*mapped, key_is_mapped))
    leaves = jax.tree.leaves(results)
    return leaves, [0] * len(leaves)


def _looped(call: Call, arguments: Tensors, mapped: Sequence[bool | None]) -> Tensors:
    def one(rows: dict[int, jax.Array]) -> Tensors:
        *inputs, key = (rows.get(at, x) for at, x in enumerate(arguments))
        return bind(call, tuple(inputs), key)

    results: Tensors = jax.lax.map(one, {at: x for at, x in enumerate(arguments) if mapped[at]})
    return results
