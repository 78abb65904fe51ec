"""The ops that have kernels of their own never wait for the device, and can be captured in a graph."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dlop.random import Key

WIDTH = 32


def layer_norm(ops, x, row):
    shape = {"normalized_shape": [WIDTH]}
    return ops.layer_norm(x, row, row, **shape), *ops.layer_norm.vjp(x, row, row, x, **shape)


def linear_fp8(ops, x, row):
    return ops.linear_fp8(x, x, row), *ops.linear_fp8.vjp(x, x, row, x)


def others(ops, x, _row):
    return *ops.silu_bias_backward(x, x), ops.dropout(x, key=Key(1, 0, 0)), ops.cast(x, "f32", "f64")


@pytest.mark.parametrize("work", [layer_norm, linear_fp8, others])
def test_a_replay_sees_new_values_and_nothing_waits(standard, runtime, work):
    first, second = np.random.default_rng(0).standard_normal((2, WIDTH, WIDTH), np.float32)
    second *= 50
    x, row = runtime.array(first), runtime.array(first[0])
    work(standard, x, row)
    with runtime.busy():
        eager = work(standard, x, row)
    with runtime.capture() as graph:
        replayed = work(standard, x, row)
    x.set(second)
    graph.replay()
    for results, values in ((eager, first), (replayed, second)):
        for got, expected in zip(results, work(standard, values, first[0]), strict=True):
            assert_allclose(got.get(), expected, rtol=0, atol=1e-3 * abs(expected).max())
