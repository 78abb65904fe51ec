"""An op's backward as its reverse-mode rule. The backward is called as any op is, so it may have its own.

JAX differentiates in reverse by transposing tangents. So a call's tangents come from a primitive that can be
transposed, and nothing else.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dlop._core.errors import ArgumentError
from dlop._core.rules import Wiring
from dlop.jax._call import Call, Tensors
from dlop.jax._primitive import bind, call_p

_tangent_p = Primitive("dlop_tangent")
_tangent_p.multiple_results = True


def jvp_rule(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    call: Call = params["call"]
    leaves = call_p.bind(*operands, **params)
    inputs, key = params["in_tree"].unflatten(operands)
    if not leaves:
        return [], []
    forward = {"input": inputs, "output": params["out_tree"].unflatten(leaves)}
    kept = [None if role == "grad" else forward[role][at] for role, at, _ in call.wiring(inputs).sources]
    moving, _ = params["in_tree"].unflatten([None if isinstance(t, ad.Zero) else t for t in tangents])
    linear, tree = jax.tree.flatten((kept, key, moving))
    types = tuple(jax.typeof(leaf).to_tangent_aval() for leaf in leaves)
    found = _tangent_p.bind(*linear, call=call, in_tree=tree, out_tree=params["out_tree"], types=types)
    return leaves, [
        ad.Zero(t) if t.dtype == jax.dtypes.float0 else x for x, t in zip(found, types, strict=True)
    ]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, call: Call, in_tree: Any, out_tree: Any, **_: Any
) -> list[Any]:
    if all(isinstance(each, ad.Zero) for each in cotangents):
        return [None] * len(operands)
    kept, key, moving = in_tree.unflatten(operands)
    wanted = tuple(x.aval.to_ct_aval() if ad.is_undefined_primal(x) else None for x in moving)
    grads = _backward(call, kept, key, wanted, out_tree.unflatten(cotangents))
    linear = [_fitted(grads.get(at), wanted[at]) for at, x in enumerate(moving) if x is not None]
    return [None] * (len(operands) - len(linear)) + linear


def _check(call: Call, wiring: Wiring, wanted: Tensors, grads: Tensors) -> None:
    name, (inputs, outputs) = call.op.__name__, call.places(wanted)
    for at, param in enumerate(inputs.params):
        if wanted[at] is not None and (obstacle := wiring.obstacle(at)):
            raise ArgumentError(f"{name}: {obstacle}, so it cannot be differentiated")
        if param["mut"]:
            raise ArgumentError(f"{name}: it writes '{param['name']}', so it cannot be differentiated")
    for at, param in enumerate(outputs.params):
        if not isinstance(grads[at], ad.Zero | None) and wiring.fate(at) == "refused":
            raise ArgumentError(
                f"{name}: it has no second derivative, since its backward takes no gradient of the saved "
                f"output '{param['name']}'"
            )


def _backward(call: Call, kept: Sequence[Any], key: Any, wanted: Tensors, grads: Tensors) -> dict[int, Any]:
    """The inputs' gradients by position, before any sum over a broadcast."""
    wiring = call.wiring(wanted)
    _check(call, wiring, wanted, grads)
    inputs = tuple(
        _conjugate(_materialised(grads[at], optional)) if role == "grad" else x
        for x, (role, at, optional) in zip(kept, wiring.sources, strict=True)
    )
    backward = call.backward(wiring, [each is not None for each in wanted])
    results = bind(backward, inputs, key if backward.form["draws"] else None)
    return dict(zip(wiring.targets, map(_conjugate, results), strict=True))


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


def _refuse_forward_mode(*_: Any, call: Call, **__: Any) -> NoReturn:
    if call.form["backward"] is None:
        raise ArgumentError(f"{call.op.__name__}: it has no backward, so it cannot be differentiated")
    raise ArgumentError(
        f"{call.op.__name__}: it has only a reverse-mode derivative; use grad or jacrev, not jvp or jacfwd"
    )


_tangent_p.def_abstract_eval(lambda *_, types, **__: types)
_tangent_p.def_impl(_refuse_forward_mode)
ad.primitive_transposes[_tangent_p] = _transpose
ad.primitive_jvps[_tangent_p] = _refuse_forward_mode
batching.primitive_batchers[_tangent_p] = _refuse_forward_mode
mlir.register_lowering(_tangent_p, _refuse_forward_mode)
