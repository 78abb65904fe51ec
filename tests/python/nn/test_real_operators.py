"""Memory orders, numbers that change, optional attributes and early gradients, in a Sequential."""

import pytest
import torch
from nn_reference import leaf
from torch.testing import assert_close

import dlop
from dlop import nn

BACKENDS = [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.full)]


@pytest.fixture(scope="module")
def real(plugin):
    return plugin("real")


def compiled(model, backend):
    torch.compiler.reset()
    return model if backend is None else torch.compile(model, backend=backend, fullgraph=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_channels_stay_last(plugin, backend):
    weight = torch.nn.Parameter(torch.randn(6, 3, 3, 3))
    conv = nn.Op(plugin("conv_relu").conv_relu, w=weight)
    model = nn.Sequential(nn.GELU(), nn.MakeExtraOutput(), conv, nn.ConstantScale(2), nn.ReLU())
    x = torch.randn(2, 3, 5, 7).contiguous(memory_format=torch.channels_last).requires_grad_()
    inner = torch.nn.functional.gelu(x)
    sides = compiled(model, backend)(x), (2 * torch.nn.functional.conv2d(inner, weight).relu(), inner)
    ours, theirs = (
        [*y, *torch.autograd.grad(sum(each.square().sum() for each in y), (x, weight))] for y in sides
    )
    assert_close(ours, theirs, atol=1e-3, rtol=1e-4)
    assert [each.stride() for each in ours[:3]] == [each.stride() for each in theirs[:3]]


@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 1, 0, 2)])
def test_any_order_gives_the_same_numbers(order, backend):
    model = nn.Sequential(
        nn.ReLU(), nn.Dropout(), nn.MakeExtraOutput(), nn.Linear(5, 4), nn.SiLU(), nn.Reshape([-1])
    )
    x, results = torch.randn(2, 3, 4, 5), []
    for given in x.clone(), torch.empty_permuted(x.shape, order).copy_(x):
        torch.manual_seed(1)
        y, extra = compiled(model, backend)(given.requires_grad_())
        results.append([y, extra, torch.autograd.grad(y.sum() + extra.square().sum(), given)])
    assert_close(*results)


@pytest.mark.parametrize("backend", BACKENDS)
def test_numbers_change_without_compiling_again(real, backend):
    model = nn.Sequential(nn.Op(real.decay, step=1, lr=1.0), nn.ConstantScale(1), nn.Dropout(0.01))
    function, x, pending = compiled(model, backend), leaf(4000), []
    for step in range(1, 13):
        model[0].step, model[0].lr, model[1].scale, model[2].p = step, 0.5**step, 3 / step, step / 100
        with torch._dynamo.config.patch(error_on_recompile=step > 2):
            pending.append((function(x), step))
    for y, step in pending:  # each backward has the numbers of its own forward
        factor = (y != 0) * 0.5**step / step * 3 / step / (1 - step / 100)
        assert_close((y, *torch.autograd.grad(y.sum(), x)), (x * factor, factor), atol=0, rtol=1e-5)


def test_a_new_number_keeps_an_ops_state(real):
    model = nn.Sequential(nn.Op(real.decay, step=1, lr=1.0), nn.ReLU())
    serials = set()
    for model[0].step in 1, 2, 4:
        assert model(torch.ones(1)).item() == 1 / model[0].step
        (step,) = model._layout().steps
        serials.add(step._fused.latest[0].plan(None)[2])
    assert len(serials) == 1
    assert repr(model[0]) == "Op(real.decay, step=4, lr=1.0)"
    with pytest.raises(dlop.Error, match="'lr' must be"):
        model[0].lr = "high"


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_optional_attributes_and_sizes_may_be_edited(real, backend):
    model, x = nn.Sequential(nn.Op(real.clamp), nn.Op(real.head, n=2)), torch.tensor([-9.0, 9, 0])
    function = compiled(model, backend)
    assert function(x).tolist() == [-9, 6]
    model[0].lo, model[0].hi, model[1].n = -1, None, 3
    assert function(x).tolist() == [-1, 9, 0]
    model[0].lo = -2
    assert function(x).tolist() == [-2, 9, 0]


def test_a_scale_that_is_a_tensor_is_read_at_each_call():
    scale = torch.tensor(2.0)
    model = nn.Sequential(nn.ReLU(), nn.ConstantScale(scale))
    assert [model(torch.ones(())).item(), scale.add_(1).item(), model(torch.ones(())).item()] == [2, 3, 3]


@pytest.mark.parametrize("frozen", [False, True])
def test_only_wanted_gradients_are_made_early(real, frozen):
    w, x = torch.nn.Parameter(torch.randn(3), requires_grad=not frozen), leaf(3)
    loss, made = nn.Sequential(nn.ConstantScale(2), nn.Op(real.dot, w=w))(x)
    loss.backward()
    assert made.item() == (1 if frozen else 3)
    assert_close((x.grad, w.grad), (2 * w, None if frozen else 2 * x))


def test_a_module_takes_no_tensor_as_a_number(plugin):
    clamp, message = plugin("real").clamp, "clamp: 'lo' must be a number in a module; got a tensor"
    with pytest.raises(dlop.ArgumentError, match=message):
        dlop.nn.Op(clamp, lo=torch.zeros(()))
    with pytest.raises(dlop.ArgumentError, match=message):
        dlop.nn.Op(clamp, lo=0.5).lo = torch.zeros(())
