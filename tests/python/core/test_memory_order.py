import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

ORDERS = st.permutations(range(4))
SHAPE = np.array([2, 3, 4, 5])


def lying_as(order):
    """Dense, with the same values in any order."""
    values = np.arange(120, dtype="f").reshape(SHAPE)
    return np.ascontiguousarray(values.transpose(order)).transpose(np.argsort(order))


@given(first=ORDERS, second=ORDERS)
def test_an_elementwise_op_keeps_the_order_of_its_first_whole_input(basics, first, second):
    a, b = lying_as(first), lying_as(second)
    for y, expected in (
        (basics.add(a, b), a + b),
        (basics.add(a[:1, :, :1], a), a[:1, :, :1] + a),
        (basics.add(np.broadcast_to(b[0], SHAPE), a), b[0] + a),
        (basics.add(b, b, out=np.empty_like(a)), b + b),
        (basics.square.vjp(b, a), 2 * a * b),
    ):
        assert_array_equal(y, expected)
        assert y.strides == a.strides
    assert basics.square(torch.from_numpy(a)).numpy().strides == a.strides


@given(order=ORDERS)
def test_outputs_lie_as_the_signature_says(plugin, order):
    real, x = plugin("real"), lying_as(order)
    like, last = real.twice_like(x), real.add_channel(x)
    assert (like.strides, last.strides) == (x.strides, lying_as((0, 2, 3, 1)).strides)
    assert_array_equal(like, 2 * x)
    for y in last, real.add_channel(x, out=np.empty_like(x)):
        assert_array_equal(y, x + np.arange(3).reshape(3, 1, 1))


def test_a_random_op_keeps_the_order_and_its_numbers(plugin):
    dropout, x = plugin("dropout").dropout, lying_as((0, 2, 3, 1))
    y = dropout(x, key=(1, 0, 0))
    assert y.strides == x.strides
    assert_array_equal(y, dropout(np.ascontiguousarray(x), key=(1, 0, 0)))


@pytest.mark.parametrize("shape", [(2, 3, 6, 5), (1, 3, 6, 5), (2, 3, 1, 5), (2, 3, 6, 1)])
def test_a_convolution_keeps_channels_last(plugin, shape):
    x, w = torch.randn(shape).to(memory_format=torch.channels_last), torch.randn(4, 3, 3, 3)
    y = plugin("conv_relu").conv_relu(x, w, padding=1)
    assert y.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(y, torch.conv2d(x, w, padding=1).relu())
