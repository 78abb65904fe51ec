"""grad and vmap, against the same functions written in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dlop


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def gemm_relu(a, b, bias=0):
    return jax.nn.relu(a @ b + bias)


def conv_relu(x, w, bias):
    return jax.nn.relu(jax.lax.conv(x, w, (2, 2), [(1, 1), (1, 1)]) + bias[:, None, None])


def assert_close(ours, theirs):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-4, strict=True), ours, theirs)


def gradients(function, arrays, argnums=None):
    argnums = tuple(range(len(arrays))) if argnums is None else argnums
    return jax.jit(jax.value_and_grad(lambda *xs: jnp.sin(function(*xs)).sum(), argnums))(*arrays)


def custom_calls(function, *arrays):
    """How many custom calls the function has, and whether it loops."""
    text = jax.jit(function).lower(*arrays).as_text()
    return text.count("custom_call @dlop"), "stablehlo.while" in text


@pytest.mark.parametrize("shapes", [[(4, 3), (3, 5), (5,)], [(2, 4, 3), (3, 5)]])
def test_gradients_of_gemm_relu(ops, shapes):
    arrays = normal(*shapes)
    for argnums in None, (1,):
        assert_close(
            gradients(ops("gemm_relu").gemm_relu, arrays, argnums), gradients(gemm_relu, arrays, argnums)
        )


def test_gradients_of_conv_relu(ops):
    arrays = normal((2, 3, 7, 6), (4, 3, 3, 3), (4,))
    ours = gradients(lambda *xs: ops("conv_relu").conv_relu(*xs, stride=2, padding=1), arrays)
    assert_close(ours, gradients(conv_relu, arrays))


@pytest.mark.parametrize("shapes", [[(2, 1, 3), (4, 1)], [(), (3,)], [(0, 1), (3,)]])
def test_a_broadcast_input_gets_a_summed_gradient(ops, shapes):
    assert_close(gradients(ops("graphs").product, normal(*shapes)), gradients(jnp.multiply, normal(*shapes)))


def test_an_unwanted_gradient_is_not_computed(ops):
    grad = jax.grad(lambda a, b: ops("graphs").product(a, b).sum())
    assert 'outputs = "10"' in jax.jit(grad).lower(*normal(3, 3)).as_text()


def test_saved_unused_variadic_integer_and_viewed_tensors(ops):
    bindings = ops("bindings")
    assert jax.grad(lambda x: bindings.split(x)[0])(1.0) == 7
    assert jax.grad(lambda x: bindings.split(x)[1])(1.0) == 1
    assert jax.grad(lambda xs: 3 * bindings.reverse(xs)[0])([1.0, 2.0]) == [0, 3]
    assert jax.grad(lambda x: ops("graphs").take(x, jnp.array([2, 2, 0])).sum())(jnp.ones(3)).tolist() == [
        1,
        0,
        2,
    ]
    assert jax.grad(lambda x: bindings.reshape(x, [2, 1])[1, 0])(jnp.ones(2)).tolist() == [0, 1]


def test_a_shared_incoming_gradient_is_unchanged(ops):
    x = jnp.array([1.0, 2.0])
    assert jax.jit(jax.grad(lambda x: jnp.sin(ops("basics").square(x) + x).sum()))(x) == pytest.approx(
        np.cos(x * x + x) * (2 * x + 1)
    )


def test_second_derivatives(ops):
    assert jax.grad(jax.grad(ops("graphs").sine))(0.5) == pytest.approx(-np.sin(0.5))
    with pytest.raises(dlop.Error, match="square_backward: it has no backward"):
        jax.grad(jax.grad(ops("basics").square))(0.5)


@pytest.mark.parametrize("mode", [lambda f: f, jax.jit, jax.checkpoint], ids=["eager", "jit", "checkpoint"])
def test_a_second_derivative_through_a_saved_output_is_refused(ops, mode):
    exp = mode(ops("graphs").exp_once)
    assert jax.grad(exp)(1.0) == pytest.approx(np.e)
    with pytest.raises(dlop.Error, match=r"exp_once: it has no second derivative, .* saved output 's'"):
        jax.grad(jax.grad(exp))(1.0)
    # This one does not go through `s`.
    assert jax.grad(lambda g: jax.vjp(exp, 1.0)[1](g)[0])(2.0) == pytest.approx(np.e)


def test_complex_gradients_are_those_of_jax(ops):
    a, b, grad = (x[0] + 1j * x[1] for x in normal((2, 2, 3), (2, 3), (2, 2, 3)))

    def derivatives(multiply):
        from_real = jax.grad(lambda x: jnp.abs(multiply(jnp.exp(1j * x), b) + a).sum())(a.real)
        holomorphic = jax.grad(lambda z: multiply(z, z), holomorphic=True)(b[0])
        return jax.vjp(multiply, a, b)[1](grad), from_real, holomorphic

    assert_close(derivatives(ops("graphs").complex_product), derivatives(jnp.multiply))


def test_an_op_with_no_backward_raises_only_when_it_is_differentiated(ops):
    add = ops("basics").add
    with pytest.raises(dlop.Error, match="add: it has no backward, so it cannot be differentiated"):
        jax.grad(add)(1.0, 2.0)
    assert jax.grad(lambda x: x * add(1.0, 2.0))(1.0) == 3
    assert jax.grad(lambda x: x * jax.lax.stop_gradient(add(x, 2.0)))(1.0) == 3


@pytest.mark.parametrize("mode", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_forward_mode_is_refused(ops, mode):
    with pytest.raises(dlop.Error, match="square: it has only a reverse-mode derivative"):
        mode(jax.jacfwd(ops("basics").square))(jnp.ones(2))


def test_dropout_replays_its_mask(ops):
    def drop(x, key):
        return ops("dropout").dropout(x, 0.25, key=key)

    x, key = jnp.ones(1000), jax.random.key(0)
    y = drop(x, key)
    assert 200 < (y == 0).sum() < 300
    for function in drop, jax.checkpoint(drop):
        assert_array_equal(jax.jit(jax.grad(lambda x, f=function: f(x, key).sum()))(x), y)


def test_vmap_and_grad_compose(ops):
    square, x = ops("basics").square, jnp.array([1.0, 2.0, 3.0])
    assert jax.grad(lambda x: jax.vmap(square)(x).sum())(x).tolist() == [2, 4, 6]
    assert jax.vmap(jax.grad(square))(x).tolist() == [2, 4, 6]
    assert_array_equal(jax.jacrev(square)(x), np.diag([2, 4, 6]))
    scanned = jax.grad(lambda x: jax.lax.scan(lambda c, _: (square(c), None), x, length=2)[0])
    assert scanned(2.0) == 32


@pytest.mark.parametrize(
    ("shapes", "in_axes"),
    [([(5, 3), (2, 4, 3)], (0, None)), ([(3, 5), (5, 4, 1)], (1, 0)), ([(4, 3), (5,)], (None, 0))],
)
def test_vmap_folds_into_the_batch(ops, shapes, in_axes):
    ours, theirs = (jax.vmap(f, in_axes) for f in (ops("graphs").product, jnp.multiply))
    assert_close(gradients(ours, normal(*shapes)), gradients(theirs, normal(*shapes)))
    assert custom_calls(ours, *normal(*shapes)) == (1, False)


def test_nested_vmaps_fold(ops):
    ours, theirs = (jax.vmap(jax.vmap(f, (0, None)), (None, 0)) for f in (ops("basics").add, jnp.add))
    arrays = normal((2, 3), (4, 5, 3))
    assert_close(ours(*arrays), theirs(*arrays))
    assert custom_calls(ours, *arrays) == (1, False)


@pytest.mark.parametrize(
    ("shapes", "in_axes", "loops"),
    [([(5, 4, 3), (3, 2)], (0, None), False), ([(4, 3), (5, 3, 2)], (None, 0), True)],
)
def test_vmap_loops_only_where_the_signature_has_no_batch(ops, shapes, in_axes, loops):
    ours, theirs = (jax.vmap(f, in_axes) for f in (ops("gemm_relu").gemm_relu, gemm_relu))
    assert_close(gradients(ours, normal(*shapes)), gradients(theirs, normal(*shapes)))
    assert custom_calls(ours, *normal(*shapes)) == (1, loops)


def test_the_gradient_of_a_batch_sums_in_one_call(ops):
    def loss(b, a):
        return jax.vmap(ops("gemm_relu").gemm_relu, (0, None))(a, b).sum()

    assert custom_calls(jax.grad(loss), *normal((3, 2), (5, 4, 3))) == (2, False)


def test_per_example_gradients_are_not_summed(ops):
    ours, theirs = (
        jax.vmap(jax.grad(lambda b, a, f=f: f(a, b).sum()), (None, 0))
        for f in (ops("gemm_relu").gemm_relu, gemm_relu)
    )
    arrays = normal((3, 2), (5, 4, 3))
    assert_close(ours(*arrays), theirs(*arrays))


def test_vmap_of_a_mutating_op(ops):
    assert jax.vmap(ops("authoring").increment, 1)(jnp.array([[1, 2]])).tolist() == [[2], [3]]


def test_vmap_gives_each_row_what_its_key_would(ops):
    def draw(like, key):
        return ops("dropout").uniform(like, key=key)

    like, keys = jnp.zeros((3, 5)), jax.random.split(jax.random.key(0), 3)
    assert_array_equal(jax.vmap(draw)(like, keys), [draw(like[0], key) for key in keys])
    assert_array_equal(jax.vmap(draw, (0, None))(like, keys[0]), [draw(like[0], keys[0])] * 3)
