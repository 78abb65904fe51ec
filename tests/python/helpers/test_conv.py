import re

import numpy as np
import pytest
import torch
from helper_requests import ACTIVATIONS, FLOATS, Helpers, assert_close, exact, random, scatter, seeds
from hypothesis import given, settings

import dlop


@pytest.fixture(scope="module")
def helpers(device):
    return device.helpers()


def check_all_passes(helpers, rng, x, w, bias, activation="none", **window):
    wide = [None if t is None else exact(t).requires_grad_() for t in (x, w, bias)]
    y = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")(*wide, **window)
    grad_y = scatter(rng, random(rng, y.shape, x.dtype.type))
    y.backward(exact(grad_y))
    actual_y, grad_x, grad_w, grad_bias = (
        None if t is None else scatter(rng, np.full(t.shape, np.nan, x.dtype)) for t in (y, x, w, bias)
    )
    helpers.conv("forward", x, w, actual_y, bias, activation, **window)
    helpers.conv("grad_input", grad_x, w, grad_y, **window)
    helpers.conv("grad_weight", x, grad_w, grad_y, grad_bias, **window)
    # A device rounds 16-bit products before the bias, and cuDNN may pick Winograd's algorithm or an FFT.
    slack = 1 if helpers.device == "cpu" else 200 if x.itemsize == 2 else 10
    assert_close(actual_y, ACTIVATIONS[activation](y.detach()), slack * (1 + float(y.detach().abs().max())))
    for actual, tensor in zip((grad_x, grad_w, grad_bias), wide, strict=True):
        if tensor is not None:
            assert_close(actual, tensor.grad, slack * (1 + float(tensor.grad.abs().max())))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rank", [1, 2, 3])
@given(rng=seeds)
@settings(max_examples=12)
def test_matches_pytorch(helpers, dtype, rank, rng):
    groups = int(rng.choice([1, 1, 2, 8]))
    inputs, outputs = rng.choice([1, 3, 8, 17] if groups < 8 else [1, 1, 2], 2)
    kernel, stride, dilation = rng.integers(1, 4, (3, rank))
    padding = rng.integers(0, 4, rank)
    size = np.maximum(dilation * (kernel - 1) + 1 - 2 * padding, 1) + rng.integers(0, 6, rank)
    x = scatter(rng, random(rng, (rng.integers(1, 4), groups * inputs, *size), dtype))
    w = scatter(rng, random(rng, (groups * outputs, inputs, *kernel), dtype))
    bias = scatter(rng, random(rng, groups * outputs, dtype)) if rng.random() < 0.5 else None
    window = {"stride": stride.tolist(), "padding": padding.tolist(), "dilation": dilation.tolist()}
    check_all_passes(helpers, rng, x, w, bias, str(rng.choice(list(ACTIVATIONS))), groups=groups, **window)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.slow_to_simulate
def test_a_large_image(helpers, dtype):
    rng = np.random.default_rng(0)
    x, w, bias = (random(rng, shape, dtype) for shape in [(2, 32, 60, 50), (24, 32, 3, 3), 24])
    check_all_passes(helpers, rng, x, w, bias, "relu", padding=[1, 1])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_survives_the_activation(helpers, dtype, activation):
    x = np.ones((1, 8, 4, 4), dtype)
    x[0, 0, 0, 0] = np.nan
    y = np.empty((1, 8, 2, 2), dtype)
    helpers.conv("forward", x, np.ones((8, 8, 3, 3), dtype), y, activation=activation)
    assert np.isnan(y[0]).tolist() == [[[True, False], [False, False]]] * 8


@pytest.mark.parametrize("channels", [1500, 1535, 3000])
def test_an_earlier_calls_nan_stays_out_of_a_deep_column(helpers, channels):
    y = np.empty((2, 16, 1, 1), np.float32)
    for size, value in [(channels, 1), (channels + 200, np.nan), (channels, 1)]:
        x, w = (np.full((count, size, 2, 1), value, np.float32) for count in (2, 16))
        helpers.conv("forward", x, w, y)
    assert (y == 2 * channels).all()


def test_empty_operands(helpers):
    bias = np.float32([-1, 2])
    y = np.full((1, 2, 3), np.nan, np.float32)
    no_channels, no_weights = np.empty((1, 0, 3), np.float32), np.empty((2, 0, 1), np.float32)
    helpers.conv("forward", no_channels, no_weights, y, bias, "relu")
    assert y.tolist() == [[[0, 0, 0], [2, 2, 2]]]
    helpers.conv("grad_weight", no_channels, no_weights, y, bias)
    assert bias.tolist() == [0, 6]

    w = np.ones((2, 4, 1), np.float32)
    helpers.conv("grad_weight", np.empty((0, 4, 3), np.float32), w, np.empty((0, 2, 3), np.float32), bias)
    assert not w.any()
    assert not bias.any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_y_may_be_x(helpers, dtype):
    x = np.array([[[1, 2, 3, 4]]], dtype)
    helpers.conv("forward", x, np.ones((1, 1, 3), dtype), x, padding=[1])
    assert x.tolist() == [[[3, 6, 9, 7]]]


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w": None}, "'w' must not be null"),
        ({"which": 3}, "'pass' must be one of DLOP_CONV_*; got 3"),
        ({"which": "grad_input", "activation": "relu"}, "'activation' must be none in a gradient's pass"),
        ({"x": zeros(1, 4)}, "'x' must be [N, C] and 1 to 3 more dimensions; got f32[1, 4]"),
        ({"x": zeros(1, 4, 5, dtype=np.int8)}, "'x' must be f32, f64, f16 or bf16; got i8[1, 4, 5]"),
        ({"w": zeros(2, 4, 3, 3)}, "'w' must have 3 dimensions, since 'x' is f32[1, 4, 5]"),
        ({"groups": 0}, "'groups' must be positive, and divide the 4 input and 2 output channels; got 0"),
        ({"groups": 2}, "'w' must have 2 input channels, since 'x' is f32[1, 4, 5] and 'groups' is 2"),
        ({"stride": [0]}, "'stride[0]' must be from 1 to 2147483647; got 0"),
        ({"padding": [-1]}, "'padding[0]' must be from 0 to 2147483647; got -1"),
        ({"dilation": [3]}, "'x' with its padding must be at least 7 in dimension 2"),
        ({"stride": [2]}, "'y' must be f32[1, 2, 2], since 'x' is f32[1, 4, 5] and 'w' is f32[2, 4, 3]"),
        ({"bias": zeros(4)}, "'bias' must be f32[2], since 'w' is f32[2, 4, 3]; got f32[4]"),
    ],
)
def test_refusals(plugin, change, message):
    helpers = Helpers(plugin("helpers"))
    request = {"which": "forward", "x": zeros(1, 4, 5), "w": zeros(2, 4, 3), "y": zeros(1, 2, 3)}
    with pytest.raises(dlop.Error, match=re.escape(f"conv: {message}")):
        helpers.conv(**request | change)
