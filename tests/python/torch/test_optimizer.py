"""The optimiser of examples/adamw, against torch.optim.AdamW."""

import copy
import importlib

import pytest
import torch
from toolchain import ROOT
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel


@pytest.fixture(scope="module")
def ours():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT)
        return importlib.import_module("examples.adamw.optimizer").AdamW


def small_gpt2():
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)).eval()


def distilgpt2():
    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


def follow(model, ours, steps, wrap=lambda step: step):
    """Trains `model`, and gives PyTorch's optimiser the same gradients for a copy of its parameters."""
    params = list(model.parameters())
    copies = [param.detach().clone() for param in params]
    optimizers = ours(params, 1e-3), torch.optim.AdamW(copies, 1e-3)
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(each, steps) for each in optimizers]
    step = wrap(optimizers[0].step)
    for tokens in torch.randint(50, (steps, 1, 8), generator=torch.Generator().manual_seed(1)):
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        for each, param in zip(copies, params, strict=True):
            each.grad = param.grad
        step()
        optimizers[1].step()
        for schedule in schedules:
            schedule.step()
    assert_close(params, copies, atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize("make", [small_gpt2, pytest.param(distilgpt2, marks=pytest.mark.full)])
def test_a_hundred_steps_under_a_schedule(ours, make):
    follow(make(), ours, 100)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_one_graph_serves_every_later_step(ours, backend):
    """The first step makes the moments, and the second finds which numbers change."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    follow(small_gpt2(), ours, 20, lambda step: torch.compile(step, backend=counter, fullgraph=True))
    assert counter.frame_count == 2


def test_a_parameter_counts_only_its_own_steps(ours):
    torch.manual_seed(0)
    params = [torch.randn(5) for _ in range(3)]
    copies = copy.deepcopy(params)
    optimizers = ours(params, 0.1), torch.optim.AdamW(copies, 0.1)
    for step in range(8):
        for at, (param, other) in enumerate(zip(params, copies, strict=True)):
            param.grad = other.grad = torch.randn(5) if (step + 1) % (at + 1) == 0 else None
        for optimizer in optimizers:
            optimizer.step()
    assert_close(params, copies)


def test_a_checkpoint_keeps_the_moments_of_bf16_parameters(ours):
    param = torch.randn(100).bfloat16()
    param.grad = torch.randn(100).bfloat16()
    first, second = ours([param]), ours([param])
    first.step()
    second.load_state_dict(first.state_dict())
    assert_close(second.state[param], first.state[param], rtol=0, atol=0)
    assert second.param_groups[0]["step"] == 1
