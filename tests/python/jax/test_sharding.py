"""Calls on arrays that are split over four CPU devices."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import dlop

STANDARD = dlop.library.load(Path(dlop.__file__).with_name("lib") / "dlop/ops.so")
RANDOM = np.random.default_rng(0)
A, B, BIAS = (RANDOM.standard_normal(shape, np.float32) for shape in [(8, 2, 6, 3), (3, 4), (4,)])


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((2, 2), ("x", "y"), (request.param,) * 2, devices=jax.devices("cpu"))


def put(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def collectives(function, *arrays):
    text = jax.jit(function).lower(*arrays).compile().as_text()
    return set(re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)", text))


@pytest.mark.parametrize("spec", [[("x", "y")], ["y", "x"], [None, "x"]], ids=str)
def test_a_batch_sharded_call_gathers_nothing(ops, mesh, spec):
    layer, arrays = ops("gemm_relu").gemm_relu, (put(mesh, A, *spec), B, BIAS)
    assert collectives(layer, *arrays) == set()
    for y in jax.jit(layer)(*arrays), layer(*arrays):
        assert y.sharding.is_equivalent_to(arrays[0].sharding, 4)
        assert_allclose(y, np.maximum(A @ B + BIAS, 0), atol=1e-5)


def test_gradients_of_shared_weights_are_only_reduced(ops, mesh):
    ours, theirs = (
        jax.grad(lambda *xs, f=f: (f(*xs) ** 2).sum(), (0, 1, 2))
        for f in (ops("gemm_relu").gemm_relu, lambda a, b, bias: jax.nn.relu(a @ b + bias))
    )
    arrays = put(mesh, A, ("x", "y")), put(mesh, B), put(mesh, BIAS)
    with jax.set_mesh(mesh):
        assert collectives(ours, *arrays) == {"all-reduce"}
        grads = jax.jit(ours)(*arrays)
    for grad, expected in zip(grads, theirs(A, B, BIAS), strict=True):
        assert_allclose(grad, expected, rtol=1e-4, atol=1e-4)


def test_broadcast_inputs_stay_whole_where_they_broadcast(ops, mesh):
    product = ops("graphs").product
    arrays = put(mesh, A, "x", None, "y"), put(mesh, A[0, :1, :, :1], None, "y")
    assert collectives(product, *arrays) == set()
    assert_array_equal(product(*arrays), A * A[0, :1, :, :1])
    with jax.set_mesh(mesh):
        grad = jax.grad(lambda a, b: product(a, b).sum(), 1)(*arrays)
    assert_allclose(grad, A.sum((0, 1, 3))[None, :, None], atol=1e-5)


def test_a_mapped_axis_may_be_sharded(ops, mesh):
    mapped, a = jax.vmap(ops("basics").square), put(mesh, A, "x")
    with jax.set_mesh(mesh):
        assert collectives(mapped, a) == set()
        assert_array_equal(mapped(a), A * A)


def assert_as_reference(mesh, ours, theirs, arrays, forward, backward):
    """The same values and gradients as on one device, by way of these collectives."""

    def gradients(function):
        return jax.grad(lambda *xs: jnp.sin(function(*xs)).sum(), range(len(arrays)))

    whole = [np.asarray(x) for x in arrays]
    expected = theirs(*whole), *gradients(theirs)(*whole)
    with jax.set_mesh(mesh):
        assert (collectives(ours, *arrays), collectives(gradients(ours), *arrays)) == (forward, backward)
        results = jax.jit(ours)(*arrays), *jax.jit(gradients(ours))(*arrays)
    for result, right in zip(results, expected, strict=True):
        assert_allclose(result, right, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("shape", "rows"), [((1, 2), None), ((2, 2), "x")], ids=["2 devices", "4 devices"])
def test_tensor_parallel_layers_only_reduce(mesh, shape, rows):
    """The first weight is split by its outputs, and the second by its inputs. The last bias counts once."""
    mesh = jax.make_mesh(
        shape, mesh.axis_names, mesh.axis_types, devices=jax.devices("cpu")[: np.prod(shape)]
    )
    ours, theirs = (
        lambda x, w1, b1, w2, b2, f=f: f(jnp.tanh(f(x, w1, b1)), w2, b2)
        for f in (dlop.jax.register(STANDARD).linear, lambda x, w, b: x @ w.T + b)
    )
    specs = {(6, 3): [rows], (8, 3): ["y"], (8,): ["y"], (5, 8): [None, "y"], (5,): []}
    arrays = [put(mesh, RANDOM.standard_normal(size, np.float32), *spec) for size, spec in specs.items()]
    assert_as_reference(mesh, ours, theirs, arrays, {"all-reduce"}, {"all-reduce"})
    assert len(re.findall(r" all-reduce\(", jax.jit(ours).lower(*arrays).compile().as_text())) == 1


def test_a_weight_that_is_split_as_the_batch_is_gets_gathered(mesh):
    arrays = put(mesh, A, "x"), put(mesh, B.T, "x")
    y = jax.jit(dlop.jax.register(STANDARD).linear)(*arrays)
    assert y.sharding.is_equivalent_to(arrays[0].sharding, 4)
    assert_allclose(y, A @ B, atol=1e-5)


@pytest.mark.parametrize("spec", [["x"], ["x", "y"], [None, "y"]], ids=str)
def test_a_batch_beside_a_group_of_dimensions(mesh, spec):
    def ours(x, weight):
        return dlop.jax.register(STANDARD).rms_norm(x, weight, normalized_shape=(6, 3), eps=1e-5)

    def theirs(x, weight):
        return x * jax.lax.rsqrt((x * x).mean((-2, -1), keepdims=True) + 1e-5) * weight

    arrays = put(mesh, A, *spec), put(mesh, A[0, 0])
    assert_as_reference(mesh, ours, theirs, arrays, set(), {"all-reduce"})
    assert jax.jit(ours)(*arrays).sharding.is_equivalent_to(arrays[0].sharding, 4)
    assert "while" not in jax.jit(jax.vmap(ours, (0, None))).lower(A, A[0, 0]).as_text()


def test_other_dimensions_are_gathered(ops, mesh):
    layer, arrays = ops("gemm_relu").gemm_relu, (put(mesh, A, "x", None, "y"), put(mesh, B, None, "x"))
    assert "all-gather" in collectives(layer, *arrays)
    assert_allclose(layer(*arrays), np.maximum(A @ B, 0), atol=1e-5)
    assert_array_equal(ops("authoring").reverse(put(mesh, BIAS, "x")), BIAS[::-1])


@pytest.mark.parametrize("spec", [[("x", "y")], [("y", "x")], ["y"], ["x", "y"], [None, "x"]], ids=str)
def test_shards_draw_what_one_device_would(ops, mesh, spec):
    def drop(x, key):
        y, pull_back = jax.vjp(lambda x: ops("dropout").dropout(x, key=key), x)
        return y, pull_back(x)[0]

    ones, key = np.ones((4, 2, 33), np.float32), jax.random.key(7)
    whole, _ = drop(ones, key)
    assert len({row.tobytes() for row in np.asarray(whole)}) == 4
    for sharded in jax.jit(drop)(put(mesh, ones, *spec), key):
        assert_array_equal(sharded, whole)
    if len(spec) == 1:
        assert collectives(drop, put(mesh, ones, *spec), key) == set()


def test_inside_shard_map(ops, mesh):
    def loss(b, a, key):
        y = ops("dropout").dropout(ops("gemm_relu").gemm_relu(a, b), key=key)
        return (y**2).sum()

    def sharded(b, a, key):
        specs = {"in_specs": (P(), P(("x", "y")), P()), "out_specs": P()}
        return jax.shard_map(lambda *xs: jax.lax.psum(loss(*xs), ("x", "y")), mesh=mesh, **specs)(b, a, key)

    key = jax.random.key(0)
    expected = jax.value_and_grad(loss)(B, A, key)
    with jax.set_mesh(mesh):
        ours = jax.jit(jax.value_and_grad(sharded))(put(mesh, B), put(mesh, A, ("x", "y")), put(mesh, key))
    for value, right in zip(ours, expected, strict=True):
        assert_allclose(value, right, rtol=1e-4)


def test_an_op_with_no_output_sees_every_shard(ops, mesh):
    def checked(x):
        ops("graphs").finite(x)
        return x + 1

    spoilt = A.copy()
    spoilt[-1, 0, 0, 0] = np.inf
    placed = jax.jit(checked, in_shardings=NamedSharding(mesh, P("x")))
    with pytest.raises(jax.errors.JaxRuntimeError, match="finite: it met inf"):
        placed(spoilt).block_until_ready()
    assert_array_equal(placed(A), A + 1)
    assert_array_equal(jax.jit(checked)(put(mesh, A, "x")), A + 1)
    jax.effects_barrier()


def test_a_sharded_mutating_op(ops, mesh):
    x = put(mesh, jnp.arange(8), ("x", "y"))
    assert collectives(ops("authoring").increment, x) == set()
    assert ops("authoring").increment(x).tolist() == list(range(1, 9))
