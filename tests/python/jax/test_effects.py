"""An op with no output runs as often as it is called, on any number of devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding

X = np.ones(10, np.float32)


def stepping(tick, x):
    """A loop's body, in which the call has the same argument each time."""
    return lambda count: (tick(x[0]), count + 1)[1]


FIVE_CALLS = {
    "in a row": lambda tick, x: [tick(x[0]) for _ in range(5)],
    "fori_loop": lambda tick, x: lax.fori_loop(0, 5, lambda _, n: stepping(tick, x)(n), 0),
    "while_loop": lambda tick, x: lax.while_loop(lambda n: n < 5 * x[0], stepping(tick, x), 0),
    "scan": lambda tick, x: lax.scan(lambda n, _: (stepping(tick, x)(n), None), 0, length=5),
    "vmap": lambda tick, x: jax.vmap(tick)(x[:5].reshape(5)),
    "cond": lambda tick, x: [lax.cond(x[0] > n - 4, tick, lambda _: None, x[0]) for n in range(9)],
    "grad of scan": lambda tick, x: jax.grad(
        lambda y: lax.scan(lambda y, _: ((tick(y), y * y)[1], None), y, length=5)[0]
    )(x[0]),
    "checkpoint": lambda tick, x: jax.grad(
        jax.checkpoint(lambda y: ([tick(y) for _ in range(5)], jnp.sin(y))[1])
    )(x[0]),
}


@pytest.mark.parametrize("axis", [None, AxisType.Auto, AxisType.Explicit], ids=["one", "auto", "explicit"])
@pytest.mark.parametrize("name", FIVE_CALLS)
def test_five_calls_run_five_times(ops, plugin, name, axis):
    x = X
    if axis is not None:
        mesh = jax.make_mesh((2,), ("x",), (axis,), devices=jax.devices("cpu")[:2])
        x = jax.device_put(X, NamedSharding(mesh, jax.P("x" if axis == AxisType.Auto else None)))
    plugin("graphs").take_ticks()
    jax.jit(lambda x: (FIVE_CALLS[name](ops("graphs").tick, x), x + 1))(x)
    jax.effects_barrier()
    assert plugin("graphs").take_ticks() == 5


def test_an_op_with_no_tensor_at_all_runs_on_a_mesh(ops, plugin):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    x = jax.device_put(X, NamedSharding(mesh, jax.P("x")))
    plugin("conformance").observed()
    jax.block_until_ready(jax.jit(lambda x: (ops("conformance").observe_zero(), x + 1))(x))
    jax.effects_barrier()
    assert plugin("conformance").observed() == 1


def test_each_shard_of_a_shard_map_makes_its_own_call(ops, plugin):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    each = jax.shard_map(
        lambda x: (ops("graphs").tick(x[0]), x)[1], mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    plugin("graphs").take_ticks()
    jax.jit(each)(X).block_until_ready()
    assert plugin("graphs").take_ticks() == 2


def test_eager_calls(ops, plugin):
    plugin("graphs").take_ticks()
    for _ in range(3):
        assert ops("graphs").tick(1.0) is None
    jax.effects_barrier()
    assert plugin("graphs").take_ticks() == 3
