import re

import numpy as np
import pytest
import torch
from helper_requests import (
    ACTIVATIONS,
    BF16,
    E4M3,
    E5M2,
    FLOATS,
    GEMM_DTYPES,
    Gemm,
    Helpers,
    assert_close,
    exact,
    gemm_request,
    random,
    scatter,
    seeds,
    tensor,
)
from hypothesis import given, settings

import dlop

F32, F64, F16 = np.float32, np.float64, np.float16
each_dtype = pytest.mark.parametrize("dtypes", GEMM_DTYPES, ids=lambda ts: "-".join(t.__name__ for t in ts))


@pytest.fixture(scope="module")
def helpers(device):
    return device.helpers()


def check(helpers, a, b, c, bias=None, alpha=1.0, beta=0.0, activation="none"):
    product = exact(a) @ exact(b)
    product = product.expand(torch.broadcast_shapes(product.shape, c.shape)).sum_to_size(c.shape)
    expected = alpha * product + (beta * exact(c) if beta else 0) + (0 if bias is None else exact(bias))
    scale = 1 + float(expected.nan_to_num(0, 0, 0).abs().max()) if c.size else 1
    if helpers.device == "cuda" and (
        a.dtype in (E4M3, E5M2) or (activation == "gelu_tanh" and c.itemsize == 2)
    ):
        scale *= 100  # tensor cores add FP8 products in fewer bits, and cuBLASLt's tanh is approximate
    expected = ACTIVATIONS[activation](expected)
    helpers.gemm(a, b, c, bias, alpha, beta, activation)
    if c.dtype == np.int32:
        np.testing.assert_allclose(c, expected, rtol=0, atol=0.5 + 1e-6)
    else:
        assert_close(c, expected, scale)


def epilogue(rng, c):
    return {
        "bias": scatter(rng, random(rng, c.shape[-1], c.dtype.type)) if rng.random() < 0.5 else None,
        "alpha": rng.choice([1, 1, -0.75, 0.5]),
        "beta": rng.choice([0, 0, 1, 0.5, -2]),
        "activation": str(rng.choice(list(ACTIVATIONS))) if rng.random() < 0.5 else "none",
    }


@pytest.mark.parametrize("activation", ["gelu", "silu", "sigmoid"])
def test_a_16_bit_result_is_rounded_once(helpers, activation):
    # The sum, -4.015625, lies halfway between two bf16 values, and each function is steep there.
    a, b = np.array([[-4, -(2**-6)]], BF16), np.ones((2, 1), BF16)
    c = np.empty((1, 1), BF16)
    helpers.gemm(a, b, c, None, 1.0, 0.0, activation)
    np.testing.assert_allclose(exact(c), ACTIVATIONS[activation](exact(a) @ exact(b)), rtol=0.01)


@each_dtype
@given(rng=seeds)
@settings(max_examples=25)
def test_any_layout_and_epilogue(helpers, dtypes, rng):
    m, n, k = rng.choice([0, 1, 1, 1, 2, 3, 7, 7, 16, 33, 33, 70], 3)
    batch = tuple(rng.integers(1, 4, rng.integers(0, 4)))
    shapes = [(*batch, m, k), (*batch, k, n), (*batch, m, n)]
    a, b, c = (scatter(rng, random(rng, s, t)) for s, t in zip(shapes, dtypes, strict=True))
    check(helpers, a, b, c, **epilogue(rng, c))


@each_dtype
@given(rng=seeds)
@settings(max_examples=25)
def test_batches_broadcast_and_sum(helpers, dtypes, rng):
    m, n, k = rng.choice([1, 2, 5, 18], 3)
    batch = rng.choice([0, 2, 2, 2, 3, 3, 3, 3], rng.integers(1, 4))
    operands = []
    for matrix, dtype in zip([(m, k), (k, n), (m, n)], dtypes, strict=True):
        own = np.where(rng.random(batch.size) < 0.6, batch, 1)[rng.integers(0, 2) :]
        # Quarters, whose sums over a batch are exact in 16 bits.
        values = (random(rng, (*own, *matrix), dtype).astype(F64) * 4).round() / 4
        operands.append(scatter(rng, values.astype(dtype)))
    a, b, c = operands
    if rng.random() < 0.3:
        a = np.broadcast_to(a, (*batch, m, k))
    if rng.random() < 0.3:
        b = np.broadcast_to(b, (*batch, k, n))
    check(helpers, a, b, c, **epilogue(rng, c))


@each_dtype
@pytest.mark.parametrize("shape", [(1, 600, 530), (203, 45, 601), (29, 1100, 70)], ids=str)
@pytest.mark.slow_to_simulate
def test_several_blocks(helpers, dtypes, shape):
    rng = np.random.default_rng(0)
    m, n, k = shape
    a, b, c = (random(rng, s, t) for s, t in zip([(m, k), (k, n), (m, n)], dtypes, strict=True))
    check(helpers, a, b, c)
    check(helpers, np.asfortranarray(a), np.asfortranarray(b), c, beta=1, activation="relu")


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("b_value", [-128, -127, 127])
@pytest.mark.parametrize("a_value", [np.int8(-128), np.int8(-127), np.int8(127), np.uint8(255)])
def test_int8_extremes_are_exact(helpers, rows, a_value, b_value):
    c = np.empty((rows, 40), np.int32)
    helpers.gemm(np.full((rows, 4099), a_value), np.full((4099, 40), b_value, np.int8), c)
    assert (c == int(a_value) * b_value * 4099).all()


def test_i32_saturates(helpers):
    c = np.empty((1, 2), np.int32)
    helpers.gemm(np.int8([[100]]), np.int8([[100, -100]]), c, alpha=1e9)
    assert c.tolist() == [[2**31 - 1, -(2**31)]]


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_fp8_value(helpers, dtype):
    a = np.arange(256, dtype=np.uint8).view(dtype).reshape(256, 1)
    c = np.empty((256, 1), F32)
    helpers.gemm(a, np.ones((1, 1), dtype), c)
    np.testing.assert_array_equal(c, a.astype(F32))


@pytest.mark.parametrize("dtype", FLOATS)
def test_beta_zero_does_not_read_c(helpers, dtype):
    c = np.full((1, 1), np.nan, dtype)
    helpers.gemm(np.array([[1, 2]], dtype), np.array([[3], [4]], dtype), c)
    assert c.tolist() == [[11]]


def test_column_major_operand(helpers):
    a = np.arange(1, 7, dtype=F32).reshape(2, 3).T
    c = np.empty((3, 2), F32)
    helpers.gemm(a, np.eye(2, dtype=F32), c)
    assert c.tolist() == [[1, 4], [2, 5], [3, 6]]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("size", [(1, 1), (40, 50)])
def test_nan_survives_the_epilogue(helpers, dtype, activation, size):
    a = np.ones((size[0], 8), dtype)
    a[0, 0] = np.nan
    c = np.empty(size, dtype)
    check(helpers, a, np.ones((8, size[1]), dtype), c, activation=activation)
    assert np.isnan(c[0]).all()


def test_relu_of_infinities(helpers):
    c = np.empty((1, 4), F32)
    helpers.gemm(F32([[1]]), F32([[np.inf, -np.inf, -3e38, -1e-30]]), c, activation="relu")
    assert c.tolist() == [[np.inf, 0, 0, 0]]
    assert not np.signbit(c).any()


@pytest.mark.parametrize("dtype", [F32, F64])
def test_c_may_overlap_the_rest(helpers, dtype):
    x = random(np.random.default_rng(0), (40, 40), dtype)
    check(helpers, x, x.T, x, bias=x[3], beta=0.5)


def test_plans_outnumber_their_cache(helpers):
    rng = np.random.default_rng(0)
    for n in [*range(1, 80), *range(1, 80, 7)]:
        check(helpers, random(rng, (2, 3), F64), random(rng, (3, n), F64), np.empty((2, n)))


def test_a_shorter_request_has_zeros_for_the_rest(helpers):
    c = np.empty((1, 1), F32)
    request = gemm_request(F32([[2]]), F32([[-3]]), c, activation="relu")
    request.struct_size = Gemm.activation.offset
    helpers.send("gemm", request)
    assert c.tolist() == [[-6]]


def zeros(*shape, dtype=F32):
    return np.zeros(shape, dtype)


def altered(array, **fields):
    made = tensor(array)
    for name, value in fields.items():
        setattr(made, name, value)
    return made


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": None}, "'a' must not be null"),
        ({"a": altered(zeros(2, 3), data=None)}, "'a' is f32[2, 3], but its data is null"),
        ({"b": altered(zeros(3, 4), device_type=2)}, "'b' must be on the call's device, cpu; got cuda:0"),
        ({"a": altered(zeros(2, 3), ndim=99)}, "'a' must have 0 to 32 dimensions; got 99"),
        ({"a": zeros(3)}, "'a' must have at least 2 dimensions; got f32[3]"),
        ({"a": zeros(2, 3, dtype=np.int32)}, "'a' must be f32, f64, f16, bf16, i8, u8, f8e4m3 or f8e5m2"),
        ({"b": zeros(3, 4, dtype=F64)}, "'b' must be f32, since 'a' is f32[2, 3]; got f64[3, 4]"),
        ({"b": zeros(5, 4)}, "'b' must be [..., K=3, N], since 'a' is f32[2, 3]; got f32[5, 4]"),
        ({"out": zeros(4, 2)}, "'c' must be [..., M=2, N=4], since 'a' is f32[2, 3] and 'b' is f32[3, 4]"),
        ({"a": zeros(2, 2, 3), "b": zeros(3, 3, 4)}, "the leading dimensions of 'a', 'b' and 'c' must"),
        ({"bias": zeros(2)}, "'bias' must be f32[4], since 'c' is f32[2, 4]; got f32[2]"),
        ({"activation": 7}, "'activation' must be one of DLOP_ACTIVATION_*; got 7"),
        ({"out": np.broadcast_to(zeros(4), (2, 4))}, "'c' is written, so its elements must not share memory"),
    ],
)
def test_refusals(plugin, change, message):
    helpers = Helpers(plugin("helpers"))
    out = np.full((2, 4), 7, F32)
    with pytest.raises(dlop.Error, match=re.escape(f"gemm: {message}")):
        helpers.gemm(**{"a": zeros(2, 3), "b": zeros(3, 4), "out": out} | change)
    assert (out == 7).all()


def test_refuses_a_missing_request(plugin):
    helpers = Helpers(plugin("helpers"))
    with pytest.raises(dlop.Error, match="gemm: the request must not be null"):
        helpers.send("gemm", None)
    with pytest.raises(dlop.Error, match="gemm: the request's struct_size must be its sizeof, 64; got 0"):
        helpers.send("gemm", Gemm())
