"""An op's backward and its tangent op. Each is called as any op is, so it may have its own.

JAX differentiates in reverse by transposing tangents. So a call's tangents come from one primitive, which
runs the tangent op, and whose transpose runs the backward.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dlop._core.errors import ArgumentError
from dlop._core.rules import Wiring
from dlop.jax import _words
from dlop.jax._call import Call, Padded, Tensors
from dlop.jax._primitive import bind

if TYPE_CHECKING:
    from dlop._native import Param

_tangent_p = Primitive("dlop_tangent")
_tangent_p.multiple_results = True


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Forward:
    """What the derivatives must know of the forward call."""

    types: tuple[Any, ...]  # the shape and dtype of each input, for the tangents of those that do not move
    padded: tuple[Any, ...]  # the items of its outputs' Padded


def jvp_rule(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    call: Call = params["call"]
    inputs, words = params["in_tree"].unflatten(operands)
    moving, _ = params["in_tree"].unflatten([None if isinstance(t, ad.Zero) else t for t in tangents])
    pairs = zip(call.places(inputs)[0].indices, moving, strict=True)
    keeping = call.keeping_for(sum({1 << index for index, t in pairs if t is not None}))
    results = bind(keeping, inputs, words)
    open_sizes = keeping.open_sizes(inputs)
    count = len(results) - len(open_sizes)
    sizes = dict(zip(open_sizes, results[count:], strict=True))
    results = results[:count] + tuple(sizes[at] for at in call.open_sizes(inputs))
    by_number = {number: sizes[at] for at, (_, number) in open_sizes.items()}
    numbers = range(call.num_sizes + 1, max(by_number, default=0) + 1)
    words = _words.with_sizes(words, [by_number.get(number, 0) for number in numbers])
    # The rule's results are those of the call as it was made.
    slots = params["out_tree"].unflatten(range(params["out_tree"].num_leaves))
    leaves = [x for x, slot in zip(results, slots, strict=True) if slot is not None]
    types = tuple(jax.typeof(leaf).to_tangent_aval() for leaf in leaves)
    if all(each.dtype == jax.dtypes.float0 for each in types):
        return leaves, [ad.Zero(each) for each in types]
    forward = {"input": inputs, "output": results}
    kept = [
        [
            forward[role][at] if role in forward else None
            for role, at, _ in call.wiring(inputs, tangent).sources
        ]
        for tangent in (False, True)
    ]
    likes = tuple(None if x is None else (jnp.shape(x), jax.typeof(x).dtype) for x in inputs)
    facts = _Forward(likes, tuple(keeping.padded_outputs(inputs).items()))
    linear, tree = jax.tree.flatten((*kept, words, moving, facts))
    # From the forward's jaxpr, JAX learns that it must know the devices to lower the tangent op.
    shared = {name: params[name] for name in ("call", "out_tree", "jaxpr")}
    found = _tangent_p.bind(*linear, in_tree=tree, types=types, **shared)
    return leaves, [
        ad.Zero(t) if t.dtype == jax.dtypes.float0 else x for x, t in zip(found, types, strict=True)
    ]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, call: Call, in_tree: Any, out_tree: Any, **_: Any
) -> list[Any]:
    if all(isinstance(each, ad.Zero) for each in cotangents):
        return [None] * len(operands)
    kept, _, words, moving, facts = in_tree.unflatten(operands)
    wanted = tuple(x.aval.to_ct_aval() if ad.is_undefined_primal(x) else None for x in moving)
    grads = _backward(call, kept, words, wanted, out_tree.unflatten(cotangents), dict(facts.padded))
    linear = [_fitted(grads.get(at), wanted[at]) for at, x in enumerate(moving) if x is not None]
    return [None] * (len(operands) - len(linear)) + linear


def _result_params(call: Call, inputs: Tensors) -> list["Param"]:
    ins, outs = call.places(inputs)
    return outs.params + [ins.params[at] for at in call.written(inputs)]


def _check(call: Call, wiring: Wiring, wanted: Tensors, grads: Tensors) -> None:
    name = call.op.__name__
    for at, each in enumerate(wanted):
        if each is not None and (obstacle := wiring.obstacle(at)):
            raise ArgumentError(f"{name}: {obstacle}, so it cannot be differentiated")
    for at, param in enumerate(_result_params(call, wanted)):
        if isinstance(grads[at], ad.Zero | None) or wiring.fate(at) != "refused":
            continue
        if param["saved"]:
            raise ArgumentError(
                f"{name}: it has no second derivative, since its backward takes no gradient of the saved "
                f"output '{param['name']}'"
            )
        what = f"what it writes to '{param['name']}'" if param["mut"] else f"'{param['name']}'"
        raise ArgumentError(
            f"{name}: its backward takes no gradient of {what}, so it cannot be differentiated"
        )


def _backward(
    call: Call, kept: Sequence[Any], words: Any, wanted: Tensors, grads: Tensors, padded: Padded
) -> dict[int, Any]:
    """The inputs' gradients by position, before any sum over a broadcast."""
    wiring = call.wiring(wanted)
    _check(call, wiring, wanted, grads)
    inputs = tuple(
        _conjugate(_materialised(grads[at], optional)) if role == "grad" else x
        for x, (role, at, optional) in zip(kept, wiring.sources, strict=True)
    )
    op = call.derived("backward")
    assert op is not None, "its lack is an obstacle"
    backward, own = call.derivative(op, wiring, [each is not None for each in wanted], words, padded)
    results = bind(backward, inputs, own)
    return dict(zip(wiring.targets, map(_conjugate, results), strict=False))


def _materialised(grad: Any, optional: bool) -> Any:
    if not isinstance(grad, ad.Zero):
        return grad
    return None if optional else ad.instantiate_zeros(grad)


def _conjugate(grad: Any) -> Any:
    """A backward is written as for PyTorch, whose complex gradients are the conjugates of JAX's."""
    return jnp.conj(grad) if grad is not None and jnp.iscomplexobj(grad) else grad


def _fitted(grad: Any, like: Any) -> Any:
    """Sums the gradient of an input that was broadcast, along dimensions or over a mesh."""
    if grad is None or like is None:
        return None
    if grad.shape != like.shape:
        grad = grad.sum(tuple(range(grad.ndim - like.ndim)))
        grad = grad.sum(tuple(dim for dim, size in enumerate(like.shape) if size == 1), keepdims=True)
    if shared := jax.typeof(grad).manual_axis_type.varying - like.manual_axis_type.varying:
        grad = jax.lax.psum(grad, tuple(sorted(shared)))
    if like.sharding.mesh.explicit_axes and jax.typeof(grad).sharding != like.sharding:
        grad = jax.sharding.reshard(grad, like.sharding)
    return jnp.asarray(grad, like.dtype)


def _push_forward(
    *operands: Any, call: Call, in_tree: Any, out_tree: Any, types: Sequence[Any], **_unused: Any
) -> list[Any]:
    _, kept, words, moving, facts = in_tree.unflatten(operands)
    name, wiring = call.op.__name__, call.wiring(moving, tangent=True)
    if (op := call.derived("tangent")) is None:
        if call.form["backward"] is None:
            raise ArgumentError(
                f"{name}: it has no tangent op and no backward, so it cannot be differentiated"
            )
        raise ArgumentError(
            f"{name}: it has only a reverse-mode derivative, since it has no tangent op; use grad or jacrev, "
            "not jvp or jacfwd"
        )
    for at, tangent in enumerate(moving):
        if tangent is not None and (obstacle := wiring.obstacle(at)):
            raise ArgumentError(f"{name}: it has no forward-mode derivative, since {obstacle}")
    wanted = out_tree.unflatten(types)
    for at, param in enumerate(_result_params(call, moving)):
        varies = wanted[at] is not None and wanted[at].dtype != jax.dtypes.float0
        if varies and not param["saved"] and wiring.fate(at) == "refused":
            raise ArgumentError(
                f"{name}: it has no forward-mode derivative, since its tangent op gives no tangent of "
                f"'{param['name']}'"
            )

    def tangent_of(at: int, optional: bool) -> Any:
        if moving[at] is not None or optional or facts.types[at] is None:
            return moving[at]
        return jnp.zeros(*facts.types[at])

    pairs = zip(kept, wiring.sources, strict=True)
    inputs = tuple(tangent_of(at, optional) if role == "tangent" else x for x, (role, at, optional) in pairs)
    derivative, own = call.derivative(
        op, wiring, [each is not None for each in wanted], words, dict(facts.padded)
    )
    found = dict(zip(wiring.targets, bind(derivative, inputs, own), strict=False))
    return [
        ad.instantiate_zeros(ad.Zero(like))
        if found.get(at) is None or like.dtype == jax.dtypes.float0
        else jnp.broadcast_to(found[at], like.shape)
        for at, like in enumerate(wanted)
        if like is not None
    ]


def _push_batch(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple[Any, Any]:
    found = jax.vmap(functools.partial(_push_forward, **params), tuple(axes))(*operands)
    return found, [0] * len(found)


def _push_twice(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [at for at, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def push(*values: Any) -> list[Any]:
        given = dict(zip(moving, values, strict=True))
        return _push_forward(*(given.get(at, x) for at, x in enumerate(operands)), **params)

    return jax.jvp(push, [operands[at] for at in moving], [tangents[at] for at in moving])


_tangent_p.def_abstract_eval(lambda *_, types, **__: types)
_tangent_p.def_impl(_push_forward)
ad.primitive_transposes[_tangent_p] = _transpose
ad.primitive_jvps[_tangent_p] = _push_twice
batching.primitive_batchers[_tangent_p] = _push_batch
mlir.register_lowering(_tangent_p, mlir.lower_fun(_push_forward))
