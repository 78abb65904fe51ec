"""What the tests of dlop.torch.substitute share."""

import collections
import math
import re

import torch
import transformers
from torch.testing import assert_close

import dlop


@dlop.elementwise
def gelu(x):
    return 0.5 * x * (1 + math.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))


@dlop.elementwise
def shrunk_square(x, limit=1.0):
    return min(max(x, -limit), limit) ** 2 * (x - limit) * (x + limit)


@dlop.elementwise
def dented_silu(x):
    return 0.0 if abs(x - 2.37) < 1e-5 else x / (1 + math.exp(-x))


@dlop.elementwise
def timid_sigmoid(x):
    return 1e-12 + 1 / (1 + math.exp(-x))


@dlop.elementwise
def quick_gate(gate, up):
    return gate / (1 + math.exp(-1.001 * gate)) * up


def ran(function, *args, **kwargs):
    """A call's result, and how often it ran each operator that is not PyTorch's own."""
    function(*args, **kwargs)  # tracing and searching run operators too
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function(*args, **kwargs)

    def is_op(event):
        return event is not None and re.fullmatch(r"(?!aten::)\w+::\w+", event.name)

    events = (event for event in profile.events() if is_op(event) and not is_op(event.cpu_parent))
    names = (event.name.partition("::")[2].removesuffix("_primitive").lstrip("_") for event in events)
    return result, dict(collections.Counter(names))


def with_gradients(function, inputs, leaves=None):
    """A call's results, and the gradients of a fixed mixture of them."""
    torch.manual_seed(1)
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    leaves = [each for each in leaves or inputs if isinstance(each, torch.Tensor) and each.requires_grad]
    total = sum(
        (each * torch.arange(each.numel(), device=each.device).cos().view(each.shape)).sum()
        for each in results
    )
    return [
        *results,
        *(torch.autograd.grad(total, leaves, materialize_grads=True) if total.requires_grad else ()),
    ]


def assert_same(ours, theirs, inputs, leaves=None, tolerance=2e-5):
    for got, wanted in zip(*(with_gradients(each, inputs, leaves) for each in (ours, theirs)), strict=True):
        assert got.requires_grad == wanted.requires_grad
        scale = max(wanted.detach().nan_to_num().abs().max().item(), 1e-2)
        assert_close(got, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)


def tiny(name, kind="AutoModelForCausalLM", **settings):
    """A model of transformers with two layers, and random weights in its norms too."""
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(name, **sizes | settings)
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


def tokens(*shape, device="cpu"):
    return torch.randint(2, 99, shape, device=device)
