"""Results that must be exact, and slopes where a formula has none."""

import numpy as np
import pytest
import torch
from devices.mirror import MirroredLibrary
from rowwise_tools import FLOATS, one_plugin

import dlop


@dlop.rowwise("is_best(z: T[..., V], label: i64[...]) -> (y: bool[...])" + FLOATS)
def is_best(z, label):
    scores = np.exp(3 * np.tanh(z / 3)) ** 1.5
    return scores[label] == scores.max()


@dlop.rowwise("if_sure(z: f32[..., V], token: i64[...]) -> (y: i64[...])")
def if_sure(z, token):
    return token + (z > 0).sum() if z.max() > 0 else -1


@dlop.rowwise("standardised(x: f64[..., D]) -> (y: f64[..., D])")
def standardised(x):
    return (x - x.mean()) / (x.std(ddof=1) + 0.01)


@dlop.rowwise("two_of(x: f32[..., D], i: i64[...], j: i64[...]) -> (y: f32[...])")
def two_of(x, i, j):
    return x[i] + x[j]


@pytest.fixture(scope="module")
def lib():
    return one_plugin("row_numbers", [is_best, if_sure, standardised, two_of])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_element_of_a_computed_row_equals_itself(lib, dtype):
    z = np.random.default_rng(0).normal(size=(500, 37)).astype(dtype)
    assert lib.is_best(z, z.argmax(-1)).all()
    assert not lib.is_best(z, z.argmin(-1)).any()


def test_a_wide_integer_result_is_not_rounded_to_f32(lib, runtime):
    z, tokens = np.float32([[1, 2, -1], [0, 0, 0]]), np.full(2, 2**40 + 1)
    for op in lib.if_sure, MirroredLibrary(runtime, lib).if_sure:
        assert op(z, tokens).tolist() == [2**40 + 3, -1]


def test_rows_that_fail_at_once_do_not_mix_their_reports(lib, runtime):
    i, j = np.tile([[5, 0], [0, 7]], 500)
    with pytest.raises(dlop.ArgumentError, match=r"'i' is out of range.*got 5$|'j' is out of range.*got 7$"):
        MirroredLibrary(runtime, lib).two_of(np.ones((1000, 3), np.float32), i, j)


def test_a_row_of_padding_has_pytorchs_gradient_through_std(lib):
    x = torch.tensor([[0, 0, 0], [1, 2, 4]], dtype=torch.float64, requires_grad=True)
    grad = torch.tensor([[1, 2, 4], [3, 0, 1]], dtype=torch.float64)
    ((x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 0.01)).backward(grad)
    torch.testing.assert_close(lib.standardised.vjp(x.detach(), grad), x.grad)


def test_an_empty_row_has_no_element(lib):
    with pytest.raises(dlop.ArgumentError, match="'label' is out of range, since the row is empty; got 0"):
        lib.is_best(np.zeros((1, 0)), np.array([0]))
