"""A call as a JAX primitive.

Unlike custom_vjp and custom_vmap, a primitive is batched before it is differentiated, so the gradient of a
mapped call is one call of the backward.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from dlop.jax._call import Call, Tensors
from dlop.jax._sharding import on_first_device, sharded_call

call_p = Primitive("dlop")
call_p.multiple_results = True


def bind(call: Call, inputs: Tensors, key: jax.Array | None) -> Tensors:
    """The primitive's operands and results are the leaves of `(inputs, key)` and of the call's results."""
    inputs = jax.tree.map(jnp.asarray, inputs)  # a rule may be given Python's numbers
    call = call.settled(inputs)
    jaxpr, types = jax.make_jaxpr(sharded_call, static_argnums=0, return_shape=True)(call, inputs, key)
    operands, in_tree = jax.tree.flatten((inputs, key))
    out_tree: Any = jax.tree.structure(types)
    results: Tensors = out_tree.unflatten(
        call_p.bind(*operands, call=call, jaxpr=jaxpr, in_tree=in_tree, out_tree=out_tree)
    )
    return results


def _evaluate(*operands: Any, jaxpr: ClosedJaxpr, **_: Any) -> Any:
    return jaxpr_as_fun(jaxpr)(*operands)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    # Inside a shard_map there is no such count, and each device makes a call of its own.
    num_devices = getattr(context.module_context.axis_context, "num_devices", 1)

    def once(*operands: Any, call: Call, in_tree: Any, **_: Any) -> list[Any]:
        inputs, key = in_tree.unflatten(operands)
        on_first_device(call, inputs, key, num_devices)
        return []

    is_placed = context.avals_out or num_devices == 1
    return mlir.lower_fun(_evaluate if is_placed else once)(context, *operands, **params)


def _types_and_effects(*_: Any, jaxpr: ClosedJaxpr, **__: Any) -> tuple[Any, Any]:
    """A call with no result has the effect of jax.debug.callback, which every transform allows."""
    kept = jaxpr if jaxpr.out_avals else jax.make_jaxpr(lambda: jax.debug.callback(print))()
    return jaxpr.out_avals, kept.effects


call_p.def_impl(_evaluate)
call_p.def_effectful_abstract_eval(_types_and_effects)
mlir.register_lowering(call_p, _lower)
