"""What `...` means to vmap."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from dlop._variadic import spread
from dlop.jax._call import Call, Tensors
from dlop.jax._primitive import bind


def batch_rule(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call, in_tree: Any, **_: Any
) -> tuple[list[jax.Array], list[int]]:
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    inputs, key = in_tree.unflatten(moved)
    mapped, key_is_mapped = in_tree.unflatten([axis is not None for axis in axes])
    if _folds(call, inputs, mapped):
        results = bind(call, _folded(call, inputs, mapped), None)
    else:
        results = _looped(call, (*inputs, key), (*mapped, key_is_mapped))
    leaves = jax.tree.leaves(results)
    return leaves, [0] * len(leaves)


def _folds(call: Call, inputs: Tensors, mapped: Sequence[bool | None]) -> bool:
    """Folding would give the rows of a random op other numbers than each gets in a call of its own."""
    params = spread(call.form["inputs"], len(inputs))
    return (
        call.form["draws"] == 0
        and all(param["batched"] for param in call.form["outputs"])
        and all(param["rank"] >= 0 for param in params if param["batched"])
        and all(p["batched"] if own else not p["mut"] for p, own in zip(params, mapped, strict=True))
    )


def _folded(call: Call, inputs: Tensors, mapped: Sequence[bool | None]) -> Tensors:
    """Puts the mapped axis before all the dimensions of `...`. Unmapped inputs broadcast along it."""
    params = spread(call.form["inputs"], len(inputs))
    depths = [
        x.ndim - bool(own) - param["rank"] if x is not None and param["batched"] else 0
        for x, param, own in zip(inputs, params, mapped, strict=True)
    ]
    return tuple(
        jnp.expand_dims(x, range(1, 1 + max(depths) - depth)) if own else x
        for x, depth, own in zip(inputs, depths, mapped, strict=True)
    )


def _looped(call: Call, arguments: Tensors, mapped: Sequence[bool | None]) -> Tensors:
    def one(rows: dict[int, jax.Array]) -> Tensors:
        *inputs, key = (rows.get(at, x) for at, x in enumerate(arguments))
        return bind(call, tuple(inputs), key)

    results: Tensors = jax.lax.map(one, {at: x for at, x in enumerate(arguments) if mapped[at]})
    return results
