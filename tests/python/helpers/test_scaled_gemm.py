import numpy as np
import pytest
from helper_requests import E4M3, E5M2

import dlop


@pytest.fixture(scope="module")
def scaled_gemm(device):
    return device.plugin("helpers").scaled_gemm


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("size", [16, 5])
@pytest.mark.parametrize("scales", [[0.5, -3], [0.5, np.nan, np.nan, np.nan, -3]], ids=["close", "aligned"])
def test_the_scales_multiply_only_the_product(scaled_gemm, dtype, size, scales):
    a, b, c = np.random.default_rng(0).integers(-4, 5, (3, size, size)).astype(np.float32)
    expected = np.maximum(3 * 0.5 * -3 * a @ b + 2 * c, 0)
    scaled_gemm(a.astype(dtype), b.astype(dtype), np.float32(scales), c)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize(
    ("dtype", "scales", "message"),
    [
        (
            np.float32,
            np.ones(2, np.float32),
            "'a' must be f8e4m3 or f8e5m2, since it has a scale; got f32[2, 2]",
        ),
        (E4M3, None, "the scales must not be null"),
    ],
)
def test_a_bad_request_writes_nothing(scaled_gemm, dtype, scales, message):
    a, c = np.ones((2, 2), dtype), np.ones((2, 2), np.float32)
    with pytest.raises(dlop.Error) as refusal:
        scaled_gemm(a, a, scales, c)
    assert (str(refusal.value), c.sum()) == (f"scaled_gemm: gemm: {message}", 4)
