"""The reference rounds with PyTorch's own FP8 dtypes, and multiplies in f64."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from standard_ops.reference import ACTIVATIONS, assert_near, exact, exact_gradients, random

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture(
    params=[torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.full)], ids=str
)
def dtype(request):
    return request.param


@pytest.fixture
def near(device):
    def check(got, expected, dtype, roundings=2):
        # Tensor cores add FP8 products with about 14 bits.
        lost = 2**-10 / torch.finfo(dtype).eps if device.name == "cuda" else 0
        assert_near(got, expected, dtype, roundings + lost)

    return check


def quantized(x, form):
    greatest = x.float().nan_to_num(0, 0, 0).abs().max() if x.numel() else 0
    scale = greatest / torch.finfo(form).max if greatest else torch.tensor(1.0)
    return (x.float() * (1 / scale)).where(x.isfinite(), torch.nan).to(form), scale


def rounded(x, form=E4M3):
    units, scale = quantized(x, form)
    return units.double() * scale


def forward(x, weight, bias=None):
    return exact(F.linear, rounded(x), rounded(weight), bias)


def gradients(x, weight, grad):
    products = exact_gradients(F.linear, [rounded(x), rounded(weight)], rounded(grad, E5M2))
    return [*products, torch.atleast_2d(grad.double()).flatten(0, -2).sum(0)]


def saved(*matrices):
    for matrix in matrices:
        units, scale = quantized(matrix, E4M3)
        yield units.T.contiguous().view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)
        yield scale


@pytest.mark.parametrize(
    ("leading", "k", "n"),
    [((2, 16), 48, 32), ((), 16, 16), ((5,), 19, 7), ((136,), 152, 8), ((0,), 4, 3)],
    ids=str,
)
def test_linear(ops, near, dtype, leading, k, n):
    x, weight, bias, grad = random(dtype, (*leading, k), (n, k), (n,), (*leading, n))
    near(ops.linear_fp8(x, weight), forward(x, weight), dtype)
    near(ops.linear_fp8(x, weight, bias), forward(x, weight, bias), dtype)
    near(ops.linear_fp8.vjp(x, weight, bias, grad), gradients(x, weight, grad), dtype)


def test_through_autograd(standard):
    *inputs, grad = random(torch.bfloat16, (2, 8, 32), (16, 32), (16,), (2, 8, 16))
    expected = gradients(*inputs[:2], grad)
    standard.linear_fp8(*(one.requires_grad_() for one in inputs)).backward(grad)
    assert_near([one.grad for one in inputs], expected, torch.bfloat16)


@pytest.mark.parametrize("form", [E4M3, E5M2], ids=str)
def test_every_value_and_every_tie_rounds_as_in_pytorch(ops, form):
    values = torch.arange(128, dtype=torch.uint8).view(form).float()
    values = values[values.isfinite()]
    ties = (values[1:] + values[:-1]) / 2
    sizes = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    column, one = torch.cat([sizes, -sizes])[:, None], torch.full((1, 1), 448.0)
    got = ops.linear_fp8(column, one) if form == E4M3 else ops.linear_fp8.vjp(column, one, None, column)[0]
    assert torch.equal(got, column.to(form).float() * 448)


@pytest.mark.parametrize("size", [0, 1e-25, 1e25])
def test_the_scale_follows_the_data(ops, near, size):
    x, weight = random(torch.float32, (16, 16), (16, 16))
    near(ops.linear_fp8(x * size, weight), forward(x * size, weight), torch.float32)


def test_subnormal_data_gives_finite_results(ops):
    assert ops.linear_fp8(torch.full((16, 16), 1e-42), torch.ones(16, 16)).abs().max() < 1e-30


@pytest.mark.parametrize("fault", [torch.inf, -torch.inf, torch.nan])
def test_an_element_that_is_not_finite_spoils_only_its_own_products(ops, near, fault):
    x, weight, grad = random(torch.float32, (16, 16), (16, 16), (16, 16))
    x[3, 5] = grad[7, 2] = fault
    y = ops.linear_fp8(x, weight)
    assert y.isnan().sum() == y[3].isnan().sum() == 16
    near(y, forward(x, weight), torch.float32)
    near(ops.linear_fp8.vjp(x, weight, None, grad)[:2], gradients(x, weight, grad)[:2], torch.float32)


@pytest.mark.parametrize("biased", [True, False])
def test_linear_and_add(ops, near, dtype, biased):
    x, weight, bias, other = random(dtype, (2, 8, 32), (16, 32), (16,) if biased else None, (2, 8, 16))
    expected = forward(x, weight, bias) * -0.5 + other
    near(ops.linear_fp8_add(x, weight, bias, other, -0.5), expected, dtype)
    ops.linear_fp8_add_in_place(x, weight, bias, other, -0.5, out=other)
    near(other, expected, dtype)


def test_backward_and_add(ops, near, dtype):
    x, weight, grad, extra = random(dtype, (16, 32), (48, 32), (16, 48), (16, 32))
    expected = gradients(x, weight, grad)
    expected[0] += extra
    near(ops.linear_fp8_add_backward(grad, *saved(x, weight), extra), expected, dtype)


def test_scales_need_no_more_than_a_floats_alignment(ops, near):
    x, weight, grad = random(torch.float32, (16, 32), (48, 32), (16, 48))
    x_units, x_scale, weight_units, weight_scale = saved(x, weight)
    scales = torch.tensor([np.nan, x_scale, weight_scale])
    got = ops.linear_fp8_backward(grad, x_units, scales[1], weight_units, scales[2])
    near(got, gradients(x, weight, grad), torch.float32)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_and_backward(ops, near, name):
    x, weight, before, grad = random(torch.bfloat16, (16, 32), (48, 32), (16, 48), (16, 48))
    *got, grad_before = getattr(ops, f"{name}_linear_fp8_backward")(grad, before, *saved(x, weight))
    assert_near([grad_before], exact_gradients(ACTIVATIONS[name], [before], grad), x.dtype)
    near(got, gradients(x, weight, grad_before), x.dtype)
