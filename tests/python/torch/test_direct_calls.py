"""`lib.op(...)` goes by way of the bridge when PyTorch must see it."""

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.autograd import grad
from torch.testing import assert_close

import dlop


def test_it_differentiates_with_any_kind_of_argument(plugin):
    w, a = torch.randn(3, 2, requires_grad=True), torch.randn(4, 3)
    expected = grad((a @ w).relu().sum(), w)
    for given in a, a.numpy(), dlop.Constant(a.numpy()):
        assert_close(grad(plugin("gemm_relu").gemm_relu(given, b=w, bias=None).sum(), w), expected)
    y = plugin("sparse").spmm(scipy.sparse.csr_array(a.numpy()), w)
    assert_close(grad(y.sum(), w), grad((a @ w).sum(), w))


def test_attributes_are_spelled_as_in_any_direct_call(plugin, bindings):
    x = torch.ones(2, requires_grad=True)
    for dtype in "f64", np.float64, np.dtype("float64"), torch.float64:
        assert plugin("training").cast(x, dtype).dtype == torch.float64
    assert plugin("training").shift(x, by=np.float32(2)).tolist() == [3, 3]
    assert bindings.reshape(x, np.array([2, 1])).shape == (2, 1)
    assert bindings["__name__"](x).requires_grad


def test_errors_stay_dlops(plugin, basics):
    x = torch.ones(2, requires_grad=True)
    for call, message in (
        (lambda: basics.add(x, torch.ones(3)), "add: "),
        (lambda: basics.add(x), "add: .*missing .*'b'"),
        (lambda: basics.add(x, [2.0]), "add: 'b' must be an array; got list"),
        (lambda: plugin("training").cast(x, "f128"), "cast: 'to' must"),
        (lambda: plugin("dropout").dropout(x, p="half"), "dropout: .*'p'"),
        (lambda: plugin("dropout").dropout(x, key=(1, 2)), "dropout: 'key' must be a dlop.random.Key"),
    ):
        with pytest.raises(dlop.ArgumentError, match=message):
            call()


def test_a_key_gives_the_same_numbers_either_way(plugin):
    dropout, x = plugin("dropout").dropout, torch.ones(99, requires_grad=True)
    key = dlop.random.Key(2**64 - 1, 2**63 + 4, 5)
    y = dropout(x, key=key)
    assert y.tolist() == dropout(np.ones(99, np.float32), key=key).tolist()
    assert grad(y.sum(), x)[0].equal(y)


def test_autocast_applies_without_grad_too(plugin):
    gemm_relu, a, out = plugin("gemm_relu").gemm_relu, torch.eye(2), torch.empty(2, 2)
    assert gemm_relu(a, a).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert gemm_relu(a.bfloat16(), a).dtype == torch.bfloat16
        assert gemm_relu(a, a, out=out) is out
        with pytest.raises(
            dlop.ArgumentError, match=r"gemm_relu: 'out' must be a torch\.float32 tensor of shape"
        ):
            gemm_relu(a, a, out=torch.empty(3))
    assert out.equal(a)


def test_plain_calls_stay_off_the_bridge_and_show_in_the_profiler(basics):
    x = torch.ones(2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        basics.add(x, x)
        with torch.inference_mode():
            basics.add(x, x)
        basics.square(x.requires_grad_())
    events = [
        (each.name, each.is_user_annotation) for each in profile.events() if each.name.startswith("basics")
    ]
    assert events == [("basics::add", True), ("basics::add", True), ("basics::square", False)]
