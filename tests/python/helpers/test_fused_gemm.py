"""The service of dlop/plugin/fused_gemm.h. The standard ops' tests take it to other devices."""

import re

import numpy as np
import pytest
from helper_requests import ACTIVATIONS, FLOATS, Helpers, assert_close, exact, random, scatter, seeds
from hypothesis import given

import dlop


@pytest.fixture(scope="module")
def helpers(plugin):
    return Helpers(plugin("helpers"))


@pytest.mark.parametrize("dtype", FLOATS)
@given(rng=seeds)
def test_a_residual_and_the_value_before_the_activation(helpers, dtype, rng):
    m, n, k = (
        rng.choice([0, 1, 3, 20, 20, 70, 70, 131]),
        rng.choice([2, 20, 64, 150]),
        rng.choice([0, 5, 64, 601]),
    )
    batch = (2, 3)[: rng.integers(3)]
    b_batch = [size if rng.random() < 0.5 else 1 for size in batch]
    a, b, bias = (random(rng, shape, dtype) for shape in [(*batch, m, k), (*b_batch, k, n), n])
    c, addend, before = (random(rng, (*batch, m, n), dtype) for _ in range(3))
    if rng.random() < 0.3:
        c, addend, before = (scatter(rng, each) for each in (c, addend, before))
    before = before if rng.random() < 0.6 else None
    addend = [addend, addend, None, c, before][rng.integers(5)]
    alpha, beta, activation = (
        rng.choice([1, 1, 0.5]),
        rng.choice([0, 1, 1, -2]),
        rng.choice(list(ACTIVATIONS)),
    )

    expected = alpha * exact(a) @ exact(b) + beta * exact(c if addend is None else addend) + exact(bias)
    helpers.fused_gemm(addend, before, a, b, c, bias, alpha, beta, str(activation))
    scale = 1 + k**0.5 * 4
    if before is not None:
        assert_close(before, expected, scale)
        expected = exact(before)
    assert_close(c, ACTIVATIONS[activation](expected), scale)


@pytest.mark.parametrize(
    ("pick", "message"),
    [
        (lambda a, c: (c[:1], None), "'addend' must be f32[4, 4], as 'c' is; got f32[1, 4]"),
        (lambda a, c: (None, c.astype(float)), "'before' must be f32[4, 4], as 'c' is; got f64[4, 4]"),
        (lambda a, c: (c.T, None), "'c' is written, so it must not share memory with another operand"),
        (lambda a, c: (None, a), "'before' is written, so it must not share memory with another operand"),
        (lambda a, c: (None, c), "'before' is written, so it must not share memory with another operand"),
    ],
)
def test_refusals(helpers, pick, message):
    a, c = np.ones((2, 4, 4), np.float32)
    with pytest.raises(dlop.Error, match=re.escape(f"gemm: {message}")):
        helpers.fused_gemm(*pick(a, c), a, a, c)
    assert (a == 1).all() and (c == 1).all()
