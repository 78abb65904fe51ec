"""Calling ops from JAX, eagerly and under jit."""

import inspect
import os
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import philox_reference
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import dlop

X = np.arange(6, dtype=np.float32).reshape(2, 3)
DTYPES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 complex64 complex128"
)
both_ways = pytest.mark.parametrize("mode", [lambda f: f, jax.jit], ids=["eager", "jit"])


def doubled(x):
    return 2 * x


def has_cuda():
    return any(device.platform == "gpu" for device in jax.devices())


@both_ways
@pytest.mark.parametrize("x", [X, X.T, np.float32(3), np.zeros((0, 3), np.float32)], ids=np.shape)
def test_square(ops, mode, x):
    y = mode(ops("basics").square)(x)
    assert isinstance(y, jax.Array)
    assert_array_equal(y, x * x, strict=True)


@both_ways
def test_optional_inputs_and_outputs(ops, mode):
    affine = mode(ops("authoring").affine)
    assert_array_equal(affine(X[1]), [2 * X[1], X[1]])
    assert_array_equal(affine(X[1], shift=X[0])[0], 2 * X[1] + X[0])


def test_variadic_and_saved_tensors(ops):
    with jax.enable_x64():
        count, ys = ops("authoring").scale_each(np.float32(2), [X[0], X.ravel()])
    assert (count.item(), [y.tolist() for y in ys]) == (2, [[0, 2, 4], [0, 2, 4, 6, 8, 10]])
    assert ops("bindings").split(np.float32(3)) == (4, 2)


@pytest.mark.parametrize("dtype", [*DTYPES.split(), "float8_e4m3fn", "float8_e5m2"])
def test_every_dtype(ops, dtype):
    x = np.array([0, 1, 3]).astype(jnp.dtype(dtype))
    with jax.enable_x64():
        assert_array_equal(ops("authoring").reverse(x), x[::-1], strict=True)


def test_every_kind_of_attribute_arrives_exactly(ops):
    attributes = ops("bindings").attributes
    with jax.enable_x64():
        assert attributes(1).tolist() == [1, 0.5, 0, 3, 32, 3, 0, 0, 0]
        given = attributes(
            np.int64(-(2**40)),
            1 / 3,
            True,
            'é "\n',
            jnp.bfloat16,
            range(4),
            [0.1],
            [True, True],
            ["", "ab", ""],
        )
        assert given.tolist() == [-(2**40), 1 / 3, 1, 5, 16, 6, 0.1, 2, 2]
        assert [np.signbit(attributes(0, f)[1]) for f in (0.0, -0.0, -np.inf)] == [False, True, True]


def test_a_hint_becomes_an_alias_and_spares_a_live_input(ops):
    square, x = ops("basics").square, jnp.asarray(X)
    assert "output_operand_aliases" in jax.jit(square).lower(x).as_text()
    assert_array_equal(jax.jit(lambda x: square(x) + x)(x), X * X + X)
    assert_array_equal(square(x), X * X)
    assert_array_equal(x, X)

    donated = jnp.asarray(X) + 0
    address = donated.unsafe_buffer_pointer()
    assert jax.jit(square, donate_argnums=0)(donated).unsafe_buffer_pointer() == address


def test_a_broadcast_or_repeated_input_is_not_overwritten(ops):
    add = ops("basics").add
    assert_array_equal(jax.jit(add)(X[0], X), X[0] + X)
    assert_array_equal(jax.jit(lambda x: add(x + 1, x + 1))(X), 2 * X + 2)


@both_ways
def test_a_mutating_op_returns_the_new_value(ops, mode):
    x = jnp.arange(3)
    assert mode(ops("authoring").increment)(x).tolist() == [1, 2, 3]
    assert x.tolist() == [0, 1, 2]


def test_views_callbacks_and_nested_calls(ops):
    assert_array_equal(ops("bindings").reshape(X, shape=(3, 2)), X.reshape(3, 2))
    assert ops("authoring").tiled_zeros(X, times=[2, 1]).shape == (4, 3)
    assert_array_equal(ops("authoring").relay(X[0], X[1]), 4 * X[0] + X[1])
    assert_array_equal(ops("sparse").transpose(X), X.T)


def test_state_lasts_between_calls(ops):
    with jax.enable_x64():
        first, second = (int(ops("authoring").count_calls()[0]) for _ in range(2))
    assert second == first + 1


def test_parallel_for_runs_on_xlas_threads(ops):
    ids = set(ops("graphs").thread_ids(np.zeros(8, np.float32)).tolist())
    names = [Path(f"/proc/self/task/{id}/comm").read_text() for id in ids]
    assert len(ids) > 1 or len(os.sched_getaffinity(0)) == 1
    assert sum("XLAEigen" in name for name in names) >= len(ids) - 1


def test_threads_share_one_function(ops):
    layer = jax.jit(ops("gemm_relu").gemm_relu)
    w = np.ones((64, 64), np.float32)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: float(layer(w * i, w).max()), range(80))) == [
            64 * i for i in range(80)
        ]


@pytest.mark.full
def test_more_calls_than_the_cache_holds(ops):
    fill = ops("authoring").visit
    total = jax.jit(lambda: sum(fill(n=1, grain=grain)[0] for grain in range(1, 2300)))
    assert [total(), total()] == [2299, 2299]


def test_random_ops_follow_their_key(ops):
    uniform, like = ops("dropout").uniform, np.zeros(9, np.float32)
    expected = philox_reference.uniform(philox_reference.bits(2**63 + 5, 8, 0, 9))
    assert_array_equal(uniform(like, key=dlop.random.Key(2**63 + 5, 8)), expected)

    draw = jax.jit(lambda key: uniform(like, key=key))
    assert_array_equal(draw(jax.random.key(1)), uniform(like, key=jax.random.PRNGKey(1)))
    assert not np.any(draw(jax.random.key(1)) == draw(jax.random.key(2)))


def test_export_keeps_symbolic_sizes(ops):
    shape = jax.export.symbolic_shape("n, 3, h + 3, 5")
    w = np.ones((2, 3, 3, 3), np.float32)
    exported = jax.export.export(
        jax.jit(lambda x: ops("basics").square(ops("conv_relu").conv_relu(x, w, stride=2))),
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("dlop")],
    )(jax.ShapeDtypeStruct(shape, np.float32))
    for batch, height in (1, 4), (3, 9):
        y = exported.call(np.ones((batch, 3, height, 5), np.float32))
        assert_array_equal(y, np.full((batch, 2, (height - 1) // 2, 2), 27**2))


def test_registering_again_and_after_an_edit(ops, basics, tmp_path):
    assert dlop.jax.register(basics) is ops("basics")
    assert str(inspect.signature(ops("dropout").dropout)) == "(x, p=0.5, *, key)"
    source = Path(__file__).parents[3] / "examples/basics/basics.c"
    versions = []
    for formula in "IN(0) * IN(0))", "IN(0) * 10)":
        text = source.read_text().replace('"basics"', '"edited"').replace("IN(0) * IN(0))", formula)
        (tmp_path / "edited.c").write_text(text)
        versions.append(dlop.jax.register(dlop.library.compile(tmp_path / "edited.c")))
    assert [float(version.square(3.0)) for version in versions] == [9, 30]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops: ops("basics").square(jnp.arange(3)), "square: 'x' must"),
        (lambda ops: ops("basics").square("x"), "square: 'x' must be a JAX or NumPy array; got str"),
        (lambda ops: ops("basics").square(X, out=X), "square: got an unexpected keyword argument 'out'"),
        (lambda ops: jax.jit(ops("gemm_relu").gemm_relu)(X, X), "gemm_relu: 'b' must be f32[K=3, N]"),
        (lambda ops: ops("sparse").spmm(X, X.T), "spmm: JAX cannot run it, since 'a' is csr"),
        (lambda ops: ops("sparse").transpose(scipy.sparse.csr_array(X)), "transpose: 'a' must be dense"),
        (lambda ops: ops("dropout").dropout(X), "dropout: missing a required argument: 'key'"),
        (lambda ops: ops("dropout").dropout(X, key=3), "dropout: 'key' must be a JAX key"),
        (lambda ops: ops("dropout").dropout(X, 2, key=jax.random.key(0)), "dropout: 0 <= p <= 1 must hold"),
        (
            lambda ops: jax.jit(ops("real").head)(X, 1),
            "head: 'n' is an attribute that the outputs' types may depend on, so it must be a Python value",
        ),
        (
            lambda ops: ops("bindings").address(X),
            "address: 'y' is u64, which JAX has only with jax_enable_x64",
        ),
        (lambda ops: dlop.jax.register("basics.so"), "register: 'lib' must come from dlop.library.load"),
        (lambda ops: dlop.jax.register(dlop.elementwise(doubled)), "or be f.library for an elementwise"),
    ],
)
def test_errors_name_the_op_and_the_reason(ops, call, message):
    with pytest.raises(dlop.Error, match=re.escape(message)):
        call(ops)


def test_an_unregistered_op_under_jit_points_to_the_bridge(basics):
    with pytest.raises(
        dlop.ArgumentError, match=r"square: 'x' is being traced by JAX, .* dlop\.jax\.register"
    ):
        jax.jit(lambda x: basics.square(x))(X)


def test_a_failing_kernel_raises_and_the_next_call_works(ops):
    misbehave = ops("authoring").misbehave
    with pytest.raises(jax.errors.JaxRuntimeError, match="misbehave: "):
        misbehave(X[0], how="dtype").block_until_ready()
    assert_array_equal(misbehave(X[0], how=""), X[0])


def test_functions_pickle(ops):
    assert_array_equal(pickle.loads(pickle.dumps(ops("basics").square))(X), X * X)


def test_lowering_for_cuda(ops):
    layer = jax.jit(jax.grad(lambda a: ops("gemm_relu").gemm_relu(a, X.T).sum()))
    assert layer.trace(X).lower(lowering_platforms=("cuda",)).as_text().count("custom_call @dlop") == 2


@pytest.mark.gpu
def test_cuda(ops):
    if not has_cuda():
        pytest.skip("JAX has no GPU")
    a, key = jax.device_put(X, jax.devices("gpu")[0]), dlop.random.Key(3)
    y, grad = jax.jit(jax.value_and_grad(lambda a: ops("gemm_relu").gemm_relu(a, X.T).sum()))(a)
    assert_allclose(y, (X @ X.T).sum())
    assert_allclose(grad, np.ones((2, 2)) @ X)
    expected = philox_reference.uniform(philox_reference.bits(3, 0, 0, 6))
    assert_array_equal(ops("dropout").uniform(a, key=key).ravel(), expected)


@pytest.mark.gpu
def test_xla_lends_workspace_on_cuda(ops):
    x, square = jax.device_put(X[1], jax.devices("gpu")[0]), ops("kernels").square_slowly
    assert_array_equal(square(x, floats=1000), X[1] ** 2)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"square_slowly: .*XLA could not allocate it: \w"):
        square(x, floats=1 << 42).block_until_ready()
