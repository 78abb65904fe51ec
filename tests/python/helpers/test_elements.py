"""The helpers copy, sum and activate."""

import re

import numpy as np
import pytest
from helper_requests import ACTIVATIONS, BF16, FLOATS, Helpers, assert_close, exact, random, scatter, seeds
from hypothesis import given, settings

import dlop

WIDTHS = [np.uint8, np.int16, np.float32, np.int64, np.complex128]


@pytest.fixture(scope="module")
def helpers(device):
    return device.helpers()


def shapes(rng):
    """A shape, and one that broadcasts to it."""
    full = rng.choice([0, 1, 1, 2, 2, 3, 3, 5, 17, 17, 40, 70], rng.integers(0, 4))
    return tuple(full), tuple(np.where(rng.random(full.size) < 0.6, full, 1)[rng.integers(0, 2) :])


@pytest.mark.parametrize("dtype", WIDTHS)
@given(rng=seeds)
def test_copy_any_layout(helpers, dtype, rng):
    full, part = shapes(rng)
    source = scatter(rng, random(rng, full if rng.random() < 0.5 else part, dtype))
    target = scatter(rng, np.zeros(full, dtype))
    helpers.copy(source, target)
    np.testing.assert_array_equal(target, np.broadcast_to(source, full))


@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0), (1, 0, 2)])
def test_copy_large_leaves_the_margin(helpers, dtype, order):
    source = random(np.random.default_rng(0), (3, 301, 333), dtype).transpose(order)
    whole = np.zeros(np.add(source.shape, 2), dtype)
    helpers.copy(source, whole[1:-1, 1:-1, 1:-1])
    np.testing.assert_array_equal(whole, np.pad(source, 1))


def test_copy_overlapping(helpers):
    x = np.arange(100, dtype=np.int32).reshape(10, 10)
    expected = x.T[::-1].copy()
    helpers.copy(x.T[::-1], x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("dtype", FLOATS)
@given(rng=seeds)
def test_sum_any_layout(helpers, dtype, rng):
    full, part = shapes(rng)
    source = scatter(rng, random(rng, full, dtype))
    target = scatter(rng, np.full(part, np.nan, dtype))
    helpers.sum(source, target)
    assert_close(target, exact(source).sum_to_size(part))


@pytest.mark.parametrize("shape", [(), (1500,), (701, 1), (3, 1, 1), (3, 1, 1500), (701, 1500)], ids=str)
@pytest.mark.slow_to_simulate
def test_sum_is_wide_and_ignores_the_threads(helpers, shape):
    source = np.random.default_rng(0).random((3, 701, 1500), np.float32)
    results = []
    try:
        for threads in (1, 2, 7):
            dlop.set_num_threads(threads)
            results.append(np.empty(shape))
            helpers.sum(source.astype(np.float64) / 3, results[-1])
    finally:
        dlop.set_num_threads(0)
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()
    narrow = np.empty(shape, np.float32)
    helpers.sum(source, narrow)
    np.testing.assert_allclose(narrow, exact(source).sum_to_size(shape), rtol=1e-7)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_every_16_bit_value_rounds_as_numpy(helpers, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    pairs = np.stack([values, np.roll(values, 1029)])
    total = np.empty(2**16, dtype)
    helpers.sum(pairs, total)
    with np.errstate(all="ignore"):
        expected = pairs.astype(np.float32).sum(0).astype(dtype)
        np.testing.assert_array_equal(total.astype(np.float32), expected.astype(np.float32))


def check_activation(helpers, activation, x, grad, y, grad_x):
    wide = exact(x).requires_grad_()
    expected = ACTIVATIONS[activation](wide)
    expected.backward(exact(grad))
    helpers.activate(activation, x, y)
    helpers.activate(activation, x, grad_x, grad)
    assert_close(y, expected.detach(), 0.1)
    assert_close(grad_x, wide.grad, 0.5)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@given(rng=seeds)
@settings(max_examples=8)
def test_activate_any_layout(helpers, dtype, activation, rng):
    shape, _ = shapes(rng)
    check_activation(helpers, activation, *(scatter(rng, random(rng, shape, dtype)) for _ in range(4)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activate_extremes_in_place(helpers, dtype, activation):
    x = np.concatenate([[np.nan, 0, 1e4, -1e4, 100, -100], np.linspace(-12, 12, 40001)]).astype(dtype)
    grad = np.ones_like(x)
    y = np.empty_like(x)
    check_activation(helpers, activation, x, grad, y, grad)
    helpers.activate(activation, x, x)
    assert x.tobytes() == y.tobytes()


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_the_slope_far_from_zero_is_zero_or_one(helpers, activation):
    x = np.float32([1e14, 1e19, -1e14, -1e19])
    slope = np.empty_like(x)
    helpers.activate(activation, x, slope, np.ones_like(x))
    np.testing.assert_array_equal(slope, x > 0)


def test_activate_shifted_onto_itself(helpers):
    x = np.arange(-1000, 2000, dtype=np.float32)
    expected = np.maximum(x[:-1], 0)
    helpers.activate("relu", x[:-1], x[1:])
    np.testing.assert_array_equal(x[1:], expected)


F32 = np.zeros(3, np.float32)


@pytest.mark.parametrize(
    ("helper", "arguments", "message"),
    [
        ("copy", (F32, np.zeros(3)), "'to' must be f32, since 'from' is f32[3]; got f64[3]"),
        ("copy", (F32, F32[:2]), "'from' must broadcast to 'to', which is f32[2]; got f32[3]"),
        ("copy", (F32, np.broadcast_to(F32[:1], 3)), "'to' is written, so its elements must not share"),
        ("sum", (F32.view(np.int32),) * 2, "'from' must be f32, f64, f16 or bf16; got i32[3]"),
        ("sum", (F32, F32[:2]), "'to' must broadcast to 'from', which is f32[3]; got f32[2]"),
        ("activate", ("relu", F32, F32[:2]), "'y' must be f32[3], as 'x' is; got f32[2]"),
        ("activate", ("relu", F32, F32, np.zeros(3)), "'grad' must be f32[3], as 'x' is; got f64[3]"),
        ("activate", (-1, F32, F32), "'activation' must be one of DLOP_ACTIVATION_*; got -1"),
    ],
)
def test_refusals(plugin, helper, arguments, message):
    helpers = Helpers(plugin("helpers"))
    with pytest.raises(dlop.Error, match=re.escape(f"{helper}: {message}")):
        getattr(helpers, helper)(*arguments)
