"""Requests on which oneDNN's own kernels give wrong numbers or crash, on one CPU or another."""

import numpy as np
import pytest
import torch
from helper_requests import ACTIVATIONS, BF16, FLOATS, Helpers, exact

NARROW = [BF16, np.float16]


@pytest.fixture(scope="module")
def helpers(plugin):
    return Helpers(plugin("helpers"))


@pytest.mark.parametrize("a_type", [np.int8, np.uint8])
def test_int8_with_a_ragged_k(helpers, a_type):
    c = np.empty((17, 63), np.float32)
    helpers.gemm(np.ones((17, 199), a_type), np.ones((199, 63), np.int8), c)
    assert (c == 199).all()


@pytest.mark.parametrize("dtype", [BF16, np.int8])
def test_a_single_row_with_gaps_is_padded_along_k(helpers, dtype):
    a, c = np.arange(6).astype(dtype)[None, ::2], np.empty((1, 7), np.float32)
    helpers.gemm(a, np.ones((3, 7), dtype), c)
    assert (c == 6).all()


@pytest.mark.parametrize("dtype", NARROW)
def test_an_infinity_stays_in_its_row_and_column(helpers, dtype):
    a, weight, c = np.ones((64, 785), dtype), np.ones((128, 785), dtype), np.empty((64, 128), np.float32)
    a[5, 0] = weight[9, 0] = np.inf
    helpers.gemm(a, weight.T, c)
    expected = np.full(c.shape, 785.0)
    expected[5] = expected[:, 9] = np.inf
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("dtype", [*NARROW, np.float32])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((1, 3, 1, 32, 32), (48, 3, 3, 3, 3), {"padding": [1] * 3}),
        ((1, 8, 1, 2, 5), (6, 4, 2, 2, 2), {"groups": 2, "padding": [1] * 3, "dilation": [2] * 3}),
        ((1, 2, 1), (4, 1, 2), {"groups": 2, "stride": [4], "padding": [1]}),
        ((2, 24, 8, 224), (24, 24, 3, 3), {"padding": [2, 2], "dilation": [2, 2]}),
        ((1, 16, 5, 1, 1), (16, 16, 7, 1, 1), {"stride": [2, 1, 1], "padding": [3, 0, 0]}),
        ((1, 16, 7, 3, 3), (16, 16, 7, 1, 1), {"stride": [2, 2, 1], "padding": [3, 0, 0]}),
        ((3, 17, 31, 7), (3, 17, 31, 7), {"stride": [2, 4], "padding": [15, 3]}),
        ((1, 16, 90), (16, 1, 31), {"groups": 16, "padding": [8]}),
        ((2, 64, 90), (8, 8, 5), {"groups": 8, "stride": [2], "padding": [24], "dilation": [12]}),
    ],
)
def test_all_passes_of_a_convolution(helpers, dtype, channels_last, x_shape, w_shape, options):
    x, w = np.ones(x_shape, dtype), np.ones(w_shape, dtype)
    if channels_last:
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    leaves = [exact(each).requires_grad_() for each in (x, w)]
    expected = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")(*leaves, **options)
    expected.sum().backward()
    y, grad_x, grad_w = (np.full(shape, np.nan, dtype) for shape in (expected.shape, x_shape, w_shape))
    helpers.conv("forward", x, w, y, **options)
    helpers.conv("grad_input", grad_x, w, np.ones_like(y), **options)
    helpers.conv("grad_weight", x, grad_w, np.ones_like(y), **options)
    for actual, wanted in (y, expected.detach()), (grad_x, leaves[0].grad), (grad_w, leaves[1].grad):
        np.testing.assert_array_equal(exact(actual), exact(wanted.numpy().astype(dtype)))


@pytest.mark.parametrize("dtype", NARROW)
def test_an_infinity_stays_in_its_pixel(helpers, dtype):
    x, y = np.ones((1, 3, 8, 8), dtype), np.empty((1, 32, 8, 8), dtype)
    x[0, 0, 4, 4] = np.inf
    helpers.conv("forward", x, np.ones((32, 3, 1, 1), dtype), y)
    np.testing.assert_array_equal(exact(y), exact(x).sum(1, keepdim=True).expand(y.shape))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_survives_a_depthwise_convolution(helpers, dtype, activation):
    y = np.zeros((1, 16, 6, 6), dtype)
    x, w = np.full((1, 16, 8, 8), np.nan, dtype), np.ones((16, 1, 3, 3), dtype)
    helpers.conv("forward", x, w, y, activation=activation, groups=16)
    assert np.isnan(y).all()
