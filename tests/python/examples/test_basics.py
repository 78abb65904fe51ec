import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(scope="module")
def lib(plugin):
    return plugin("basics")


def test_square_in_place_and_its_gradient(lib, dtype):
    x, grad = np.random.default_rng(0).normal(size=(2, 3, 37)).astype(dtype)
    expected = x * x
    assert_array_equal(lib.square(x), expected, strict=True)
    assert_array_equal(np.reshape(lib.square.vjp(x, grad), x.shape), 2 * x * grad, strict=True)
    lib.square(x, out=x)
    assert_array_equal(x, expected)


@given(shapes=arrays.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=5))
def test_add_broadcasts(lib, dtype, shapes):
    random = np.random.default_rng(0)
    a, b = (random.normal(size=shape).astype(dtype) for shape in shapes.input_shapes)
    assert_array_equal(lib.add(a, b), a + b, strict=True)


@pytest.mark.parametrize("x", [[0, 5, 0, 7], [0, 0], [], [1, -0.0, np.nan, 1e-45, 0]])
def test_nonzero(lib, dtype, x):
    x = np.array(x, dtype)
    assert_array_equal(lib.nonzero(x), np.flatnonzero(x), strict=True)
