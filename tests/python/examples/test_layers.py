"""examples/gemm_relu and examples/conv_relu, against PyTorch in f64."""

import functools
import itertools

import pytest
import torch
from torch.testing import assert_close

import dlop

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def eighths(shape, dtype, seed):
    """Values whose sums are exact, so that no rounding puts one on the other side of ReLU's corner."""
    return (torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed)) / 8).to(dtype)


def exactly(reference, inputs):
    """The reference's result, a gradient for it, and the inputs' gradients."""
    exact = [x.double().detach().requires_grad_() for x in inputs]
    y = reference(*exact)
    grad = eighths(y.shape, y.dtype, 9)
    return [t.detach().to(inputs[0].dtype) for t in (y, grad, *torch.autograd.grad(y, exact, grad))]


def check(op, reference, inputs, **window):
    y, grad, *expected = exactly(functools.partial(reference, **window), inputs)
    gradients = op.vjp(*[*inputs, None][:3], grad, **window)[: len(inputs)]
    tolerance = TOLERANCE[y.dtype]
    assert_close([op(*inputs, **window), *gradients], [y, *expected], rtol=tolerance, atol=tolerance)


def operands(dtype, *shapes):
    return [eighths(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def linear(a, b, bias=0):
    return torch.relu(a @ b + bias)


def conv(*inputs, **window):
    return torch.relu(torch.conv2d(*inputs, **window))


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("a", [(5, 7), (2, 3, 4, 7), (0, 7), (3, 0)], ids=str)
@pytest.mark.parametrize("count", [2, 3], ids=["no bias", "bias"])
def test_gemm_relu(device, dtype, a, count):
    check(device.plugin("gemm_relu").gemm_relu, linear, operands(dtype, a, (a[-1], 6), (6,))[:count])


def test_gemm_relu_takes_any_strides(device):
    a, b, bias = operands(torch.float32, (10, 21), (6, 7), (12,))
    check(device.plugin("gemm_relu").gemm_relu, linear, [a[::2, ::3], b.T, bias[::2]])


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("window", [{}, {"stride": 2, "padding": 1}, {"groups": 2, "padding": 2}], ids=str)
@pytest.mark.parametrize("count", [2, 3], ids=["no bias", "bias"])
def test_conv_relu(device, dtype, window, count):
    inputs = operands(dtype, (2, 4, 7, 6), (6, 4 // window.get("groups", 1), 3, 2), (6,))
    check(device.plugin("conv_relu").conv_relu, conv, inputs[:count], **window)


@pytest.mark.parametrize("wanted", list(itertools.product([True, False], repeat=3))[:-1], ids=str)
@pytest.mark.parametrize(
    ("name", "reference", "shapes"),
    [
        ("gemm_relu", linear, [(2, 5, 7), (7, 6), (6,)]),
        ("conv_relu", conv, [(2, 3, 5, 5), (4, 3, 3, 3), (4,)]),
    ],
)
def test_any_subset_of_the_gradients(plugin, name, reference, shapes, wanted):
    plugin(name)
    inputs = operands(torch.float32, *shapes)
    y, grad, *expected = exactly(reference, inputs)
    buffers = [torch.full(shape, 99.0) for shape in shapes]
    plugin("authoring_caller").some_gradients(grad, *inputs[:2], y, *buffers, wanted=wanted)
    for got, right, flag in zip(buffers, expected, wanted, strict=True):
        assert_close(got, right if flag else torch.full_like(right, 99))


@pytest.mark.parametrize(
    ("w", "window", "named"),
    [
        ((2, 4, 1, 1), {"stride": 0}, "stride"),
        ((2, 4, 1, 1), {"groups": 0}, "groups"),
        ((2, 4, 1, 1), {"padding": -1}, "padding"),
        ((3, 2, 1, 1), {"groups": 2}, "groups"),
        ((2, 3, 1, 1), {}, "'w'"),
        ((2, 4, 4, 1), {}, "KH"),
    ],
)
def test_conv_relu_refuses_a_window_that_cannot_be(plugin, w, window, named):
    with pytest.raises(dlop.Error, match=f"conv_relu: .*{named}"):
        plugin("conv_relu").conv_relu(torch.ones(1, 4, 3, 3), torch.ones(w), **window)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("count", [2, 3], ids=["no bias", "bias"])
def test_conv_relu_with_channels_last(device, dtype, count):
    x, w, bias = operands(dtype, (2, 4, 7, 6), (6, 4, 3, 2), (6,))
    x, w = (tensor.to(memory_format=torch.channels_last) for tensor in (x, w))
    check(device.plugin("conv_relu").conv_relu, conv, [x, w, bias][:count], padding=1)


@pytest.mark.parametrize("wanted", [(0, 1, 2), (0,), (2,)], ids=str)
def test_conv_relu_s_gradients_keep_channels_last(plugin, wanted):
    x, w, bias = operands(torch.float32, (2, 4, 7, 6), (6, 4, 3, 2), (6,))
    inputs = [*(tensor.to(memory_format=torch.channels_last) for tensor in (x, w)), bias]
    _, grad, *expected = exactly(conv, inputs)
    leaves = [inputs[at].requires_grad_() for at in wanted]
    y = plugin("conv_relu").conv_relu(*inputs)
    assert y.is_contiguous(memory_format=torch.channels_last)
    for at, gradient in zip(wanted, torch.autograd.grad(y, leaves, grad), strict=True):
        assert_close(gradient, expected[at])
        assert gradient.stride() == inputs[at].stride()
