"""Lists, numbers that change, writes with gradients, tangents, data-dependent sizes, and constants."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dlop

X = jnp.arange(12.0).reshape(2, 6) / 7 - 0.5


@pytest.fixture
def real(ops):
    return ops("real")


def assert_trees_close(ours, theirs):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-6), ours, theirs)


def test_an_optimiser_step_compiles_once(real):
    step = jax.jit(real.sgd_any)
    ws, gs = [X, X[0, 0], X[1]], [X * 2, X[1, 1], X[0]]
    for lr in 0.1, 0.2, 0.3:
        assert_trees_close(step(ws, gs, lr), [w - lr * g for w, g in zip(ws, gs, strict=True)])
    assert step._cache_size() == 1
    assert real.sgd([], [], 0.1) == []
    with pytest.raises(dlop.ArgumentError, match="sgd: 'gs' must have 1 arrays, as 'ws' has; got 3"):
        real.sgd([X[0]], [X[0]] * 3, 0.1)


def test_lists_differentiate_and_map(real):
    def ours(xs, x):
        return sum(
            (y * y).sum() for y in (*real.products(xs, xs[::-1]), real.chunk(x, 3)[1], *real.split(x, [1, 5]))
        )

    def theirs(xs, x):
        return sum((y * y).sum() for y in (xs[0] * xs[1], xs[1] * xs[0], x[..., 2:4], x))

    for transform in lambda f: jax.jit(jax.grad(f, (0, 1))), jax.vmap:
        assert_trees_close(transform(ours)([X, X + 1], X), transform(theirs)([X, X + 1], X))


@pytest.mark.parametrize("x64", [False, True])
def test_traced_numbers(real, x64):
    def ours(x, step, lr):
        return real.clamp(real.decay(x, step, lr), lo=-lr / 8, hi=None).sum()

    def theirs(x, step, lr):
        return jnp.maximum(x * lr / step, -lr / 8).sum()

    with jax.enable_x64(x64):
        steps, rates = jnp.arange(1, 4), jnp.array([0.5, 1, 3])
        for transform in (
            lambda f: jax.jit(jax.value_and_grad(f))(X, 2, 0.5),
            lambda f: jax.jit(f)(X, jnp.uint32(2**31 + 5), 2**30),
            lambda f: jax.vmap(jax.grad(f), (None, 0, 0))(X, steps, rates),
            lambda f: jax.vmap(f, (0, None, None))(X, steps[1], rates[2]),
            lambda f: jax.grad(lambda x: jax.lax.map(lambda each: f(x, *each), (steps, rates)).sum())(X),
        ):
            assert_trees_close(transform(ours), transform(theirs))


def test_a_traced_number_of_a_random_op_on_a_mesh(ops):
    dropout, key = ops("dropout").dropout, jax.random.key(1)
    x = jax.device_put(jnp.ones((4, 50)), jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x")))
    y, vjp = jax.vjp(lambda x: jax.jit(dropout)(x, 0.25, key=key), x)
    assert_array_equal(y, dropout(jnp.ones((4, 50)), 0.25, key=key))
    assert_array_equal(vjp(x)[0], y)


def test_a_traced_number_is_checked_and_has_no_gradient(real):
    with pytest.raises(dlop.ArgumentError, match="decay: 'lr' is an attribute, which gets no gradient"):
        jax.grad(lambda lr: real.decay(X, 1, lr).sum())(0.5)
    with pytest.raises(dlop.ArgumentError, match=r"decay: 'step' must be one int; got float32\[\]"):
        jax.jit(real.decay)(X, 1.5, 0.5)
    with pytest.raises(jax.errors.JaxRuntimeError, match="decay: step >= 1 must hold; got 'step' = 0"):
        jax.jit(real.decay)(X, 0, 0.5).block_until_ready()


def test_optional_attributes(real):
    assert real.given(X[0, 0]).tolist() == [-1] * 5
    assert real.given(X[0, 0], 0, False, "b", "f16", []).tolist() == [0, 0, 1, 2, 0]
    assert_array_equal(real.clamp(X * 20), jnp.minimum(X * 20, 6))


def test_derivatives_through_a_write(real):
    def turned(x):
        z = (x[..., 0] + 1j * x[..., 1]) * jnp.exp(1j * X[0, :3])
        return jnp.stack([z.real, z.imag], -1)

    x = X.reshape(2, 3, 2)
    assert_trees_close(
        jax.jacrev(lambda x: real.exponentiate(real.rope(x, X[0, :3])))(x),
        jax.jacrev(lambda x: jnp.exp(turned(x)))(x),
    )
    assert_trees_close(jax.jacfwd(lambda x: real.rope(x, X[0, :3]))(x), jax.jacfwd(turned)(x))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: jax.jvp(f, (x,), (x[::-1],)),
        jax.jacfwd,
        lambda f: jax.jit(jax.hessian(lambda x: f(x).prod())),
        lambda f: jax.vmap(jax.jacfwd(jax.grad(f))),
        lambda f: lambda x: jax.linearize(f, x)[1](x),
        lambda f: lambda x: jax.jit(jax.linearize(f, x)[1])(x),
    ],
)
def test_forward_mode_agrees_with_jaxs(real, transform):
    assert_trees_close(transform(lambda x: real.sine(x * x))(X[0]), transform(lambda x: jnp.sin(x * x))(X[0]))


def test_a_hessian_through_a_saved_output_is_never_zero(real):
    assert_trees_close(jax.jacfwd(real.exp)(X[0]), jax.jacfwd(jnp.exp)(X[0]))
    with pytest.raises(
        dlop.Error, match=r"exp_backward: .* the tangent op of exp gives no tangent of 'slope'"
    ):
        jax.hessian(lambda x: real.exp(x).sum())(X[0])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_a_forward_learns_which_gradients_are_needed(real, wrap):
    assert wrap(real.dot)(X[0], X[1])[1] == 0
    for numbers, made in ((0,), 1), ((1,), 2), ((0, 1), 3):
        grads, found = jax.grad(wrap(real.dot), numbers, has_aux=True)(X[0], X[1])
        assert_trees_close(grads, tuple(X[1 - at] for at in numbers))
        assert found == made or wrap is jax.checkpoint


def test_sizes_that_depend_on_the_data_are_padded(real, ops):
    xs = np.stack([X[::-1], X, -abs(X), X * jnp.array([-1, 1, -1, 1, -1, 1])])
    for x, y, index, count in zip(xs, *jax.jit(jax.vmap(real.columns))(xs), strict=True):
        assert count == (x[0] > 0).sum()
        assert_array_equal(index, jnp.nonzero(x[0] > 0, size=6)[0])
        assert_array_equal(y, np.pad(x[:, x[0] > 0], ((0, 0), (0, 6 - count))))
    assert [each.shape for each in real.columns(X[:, :0])] == [(2, 0), (0,), ()]
    with jax.enable_x64():
        picked = jax.grad(lambda x: x[ops("basics").nonzero(x)[0][:2]].sum())(jnp.array([0.0, 2, 3]))
        assert picked.tolist() == [0, 1, 1]
        # It gives only integers, so it needs no tangent op.
        picked = jax.jacfwd(lambda x: x[ops("basics").nonzero(x)[0][:2]].sum())(jnp.array([0.0, 2, 3]))
        assert picked.tolist() == [0, 1, 1]


def test_a_constant_is_packed_once(ops):
    packed, weights = ops("training").packed, [dlop.Constant(np.full((2, 2), each, "f")) for each in (1, 2)]
    closed, given = (
        jax.jit(lambda x: [packed(x, w) for w in weights]),
        jax.jit(lambda x, ws: [packed(x, w) for w in ws]),
    )
    for _ in range(3):
        for found in closed(X[0, :2]), given(X[0, :2], weights):
            assert [each.tolist() for each in found] == [[1, 4], [1, 8]]


def test_a_symbolic_size_is_refused_where_an_attribute_is_fixed(real):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    with pytest.raises(dlop.ArgumentError, match="chunk: 'parts' is fixed when XLA compiles"):
        jax.eval_shape(lambda x: real.chunk(x, x.shape[0]), x)
