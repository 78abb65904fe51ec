"""PyTorch in f64, on the same rounded inputs, is the reference for the standard ops."""

import functools

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def random(dtype, *shapes):
    return [None if shape is None else torch.randn(shape).to(dtype) for shape in shapes]


def exact(function, *inputs):
    return function(*(None if x is None else x.double() for x in inputs))


def exact_gradients(function, inputs, grad):
    leaves = [None if x is None else x.double().clone().requires_grad_() for x in inputs]
    function(*leaves).backward(grad.double())
    return [None if x is None else x.grad for x in leaves]


def assert_near(got, expected, dtype, roundings=2):
    """Within a few roundings of the largest value, and the error of sums in f32 or f64."""
    if isinstance(expected, list | tuple):
        for one, other in zip(got, expected, strict=True):
            assert_near(one, other, dtype, roundings)
    elif expected is None:
        assert got is None
    else:
        assert got.dtype == dtype
        error = roundings * torch.finfo(dtype).eps / 2
        error += 1e-14 if dtype == torch.float64 else 1e-6
        largest = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=error * largest, equal_nan=True)
