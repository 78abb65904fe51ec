"""`vjp` through a write and with early gradients, and `jvp`."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import dlop

RANDOM = np.random.default_rng(0)
X, T, G = (RANDOM.normal(size=(2, 3, 2)).astype("f") for _ in range(3))
ANGLE = np.array([0.1, 1, -2], "f")
for shared in X, T, G:
    shared.flags.writeable = False


@pytest.fixture(scope="module")
def real(plugin):
    return plugin("real")


@pytest.fixture(scope="module")
def tangents(plugin):
    return plugin("tangents")


def turned(pairs, angle):
    z = (pairs[..., 0] + 1j * pairs[..., 1]) * np.exp(1j * angle)
    return np.stack([z.real, z.imag], -1)


def test_vjp_goes_through_a_write_and_makes_none(real):
    grad_x, grad_angle = real.rope.vjp(X, ANGLE, G)
    assert_allclose(grad_x, turned(G, -ANGLE), atol=1e-6)
    assert grad_angle is None
    assert not real.rope.vjp(X, ANGLE, None)[0].any()
    # This backward takes the value after the write.
    for x in X, dlop.Constant(X), X.copy(order="F"):
        assert_allclose(real.exponentiate.vjp(x, G), G * np.exp(X), rtol=1e-6)
    x = torch.tensor(X)
    assert_allclose(real.exponentiate.vjp(x, torch.tensor(G)), G * np.exp(X), rtol=1e-6)
    assert (x._version, x.tolist()) == (0, X.tolist())


def test_vjp_takes_the_gradients_of_outputs_and_then_of_writes(tangents):
    xs, count = [X[0, 0], X[1, :, 0]], np.zeros((), "f")
    grad_count, grad_xs = tangents.square_all.vjp(count, xs, np.float32(3), [G[0, 0], None])
    assert grad_count is None
    assert_allclose(grad_xs[0], 2 * xs[0] * G[0, 0] + 3, rtol=1e-6)
    assert_array_equal(grad_xs[1], [3, 3, 3])
    assert count == 0


def test_vjp_wants_every_early_gradient(real):
    x, w = X.ravel(), T.ravel()
    assert_array_equal(real.dot.vjp(x, w, np.float32(2), None), [2 * w, 2 * x])


def test_jvp(real):
    assert_allclose(real.sine.jvp(X, T), T * np.cos(X), rtol=1e-6)
    assert_allclose(real.sine.jvp(dlop.Constant(X), None), np.zeros_like(X))
    assert_allclose(real.sine_backward.jvp(G, X, None, T), -T * G * np.sin(X), rtol=1e-6)
    assert_allclose(real.sine_backward.jvp(G, T, x=X), T * np.cos(X), rtol=1e-6)
    assert_allclose(real.rope.jvp(X, ANGLE, T, None), turned(T, ANGLE), atol=1e-6)
    x, t = torch.tensor(X), torch.tensor(T)
    torch.testing.assert_close(real.sine.jvp(x, t), torch.func.jvp(torch.sin, (x,), (t,))[1])
    assert not real.sine.jvp(x, None).any()


def test_jvp_gives_the_tangents_of_outputs_and_then_of_writes(tangents):
    xs, count = [X[0, 0], X[1, :, 0]], np.zeros((), "f")
    total, squares = tangents.square_all.jvp(count, xs, None, [T[0, 0], None])
    assert_allclose(total, T[0, 0].sum(), rtol=1e-6)
    assert_allclose(squares[0], 2 * xs[0] * T[0, 0], rtol=1e-6)
    assert_array_equal(squares[1], [0, 0, 0])


def test_jvp_gives_the_tangent_op_saved_outputs_and_attributes(tangents):
    assert_allclose(tangents.growth.jvp(X, T), 2 * np.exp(2 * X) * T, rtol=1e-6)
    assert_allclose(tangents.growth.jvp(X, T, rate=-1), -np.exp(-X) * T, rtol=1e-6)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_a_tangent_has_the_shape_of_its_output(tangents, array):
    got = tangents.add.jvp(array(X), array(ANGLE[:2]), None, array(T[0, 0]))
    assert type(got) is type(array(X))
    assert_array_equal(got, np.broadcast_to(T[0, 0], X.shape), strict=True)


def test_refusals(real, tangents):
    count, xs = np.zeros((), "f"), [ANGLE, ANGLE]
    for call, message in (
        (
            lambda: real.rope.vjp(X, ANGLE, ANGLE),
            r"the gradient of 'new_x' must be f32\[2, 3, 2\]; got f32\[3\]",
        ),
        (lambda: real.exponentiate.vjp(), "vjp takes up to 1 inputs and then 1 gradients"),
        (lambda: real.twice.jvp(X, T), "twice: the op has no tangent op"),
        (lambda: real.sine.jvp(X), "sine: jvp takes up to 1 inputs and then as many tangents"),
        (lambda: real.sine.jvp(X, T, out=T), "sine: jvp takes no 'out'"),
        (lambda: real.sine.jvp(X, T[0]), r"'tangent_x' must be f32\[2, 3, 2\], as 'x' is; got f32\[3, 2\]"),
        (lambda: real.sine.jvp(X, 1.0), "sine: 'tangent_x' must be an array"),
        (
            lambda: real.rope.jvp(X, ANGLE, T, ANGLE),
            "'tangent_angle' must be None, since its tangent op takes no tangent of 'angle'",
        ),
        (
            lambda: tangents.square_all.jvp(count, xs, None, xs[:1]),
            "'tangent_xs' must be a list of 2 arrays; got 1",
        ),
    ):
        with pytest.raises(dlop.ArgumentError, match=message):
            call()
