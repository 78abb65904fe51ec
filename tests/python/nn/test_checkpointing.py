"""A checkpoint's two runs agree, even if only one of them can fuse."""

from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import torch
from nn_reference import calls, leaf, randomised
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from dlop import nn


class Passing(TorchDispatchMode):
    products = 0

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        self.products += function == torch.ops.aten.addmm.default
        return function(*arguments, **(named or {}))


# FlopCounterMode also puts a hook on every module, so that each is a step of its own.
MODES = {"none": nullcontext, "dispatch": Passing, "flops": partial(FlopCounterMode, display=False)}


def gradients(function, model, x, forward=nullcontext, backward=nullcontext):
    torch.manual_seed(1)
    with forward():
        loss = sum(y.float().square().sum() for y in function(x, x))
    with backward():
        loss.backward()
    grads = [each.grad for each in (x, *model.parameters())]
    model.zero_grad()
    x.grad = None
    return grads


@pytest.fixture
def model(fusing, plugin):
    """Every tensor is square, so that a checkpoint's own comparison of shapes catches nothing."""
    modules = [
        *(nn.LayerNorm(8), nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Dropout(0.3)),
        *(nn.MakeExtraOutput(), nn.Bias(8), nn.GELU(), nn.Reshape([2, 4, 8]), nn.Linear(8, 16), nn.SwiGLU()),
        *(nn.Reshape([8, 8]), nn.Dropout(0.3), nn.Add(), nn.RMSNorm(8), nn.SiLU(inplace=True)),
        *(nn.Op(fusing.jitter), nn.Op(plugin("fusion").sigmoid), nn.ConstantScale(2), nn.Linear(8, 8)),
    ]
    modules[3].weight.requires_grad_(False)
    return randomised(nn.Sequential(*modules))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("forward", "backward"), [*product(MODES, MODES), ("function", "none")])
def test_a_mode_may_be_active_in_either_run(forward, backward, reentrant, model):
    x, modes = leaf(8, 8), (MODES.get(forward, BaseTorchFunctionMode), MODES[backward])
    expected = gradients(model, model, x)
    got = gradients(partial(checkpoint, model, use_reentrant=reentrant), model, x, *modes)
    assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_mode_in_the_second_run_under_autocast(reentrant):
    first = nn.MakeExtraOutput(), nn.Linear(8, 8), nn.Dropout(), nn.LayerNorm(8), nn.Linear(8, 8)
    model, x = nn.Sequential(*first, nn.Add()), leaf(8, 8)
    autocast, checkpointed = (
        partial(torch.autocast, "cpu"),
        partial(checkpoint, model, use_reentrant=reentrant),
    )
    got = gradients(checkpointed, model, x, autocast, MODES["flops"])
    assert_close(got, gradients(model, model, x, autocast), atol=0.3, rtol=0.05)


def test_it_stays_fused(model):
    gradients(partial(checkpoint, model, use_reentrant=False), model, leaf(8, 8))
    assert "not fused" not in model.plan()
    assert "linear_relu" in calls(model, "forward")


def test_selective_checkpointing_finds_the_products(model):
    x, counts = leaf(8, 8), []
    for kept in [], [torch.ops.aten.addmm.default]:
        contexts, counter = partial(create_selective_checkpoint_contexts, kept), Passing()
        checkpointed = partial(checkpoint, model, use_reentrant=False, context_fn=contexts)
        got = gradients(checkpointed, model, x, backward=lambda counter=counter: counter)
        assert_close(got, gradients(model, model, x), atol=1e-4, rtol=1e-4)
        counts.append(counter.products)
    assert counts == [4, 0]
