"""What a dlop.nn.Sequential must compute, by PyTorch's own functions."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dlop import nn


def mlp(nn):
    """`nn` is torch.nn or dlop.nn."""
    return nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 3))


def gated(activation, x):
    a, b = x.chunk(2, -1)
    return activation(a) * b


def step(module, x, extras, outputs):
    if isinstance(module, nn.Sequential):
        for child in module:
            x = step(child, x, extras, outputs)
        return x
    match module:
        case nn.Op():
            x, *more = module.reference(x, *(extras.pop(0) for _ in range(module._branches()[0])))
            outputs += more
            return x
        case nn.MakeExtraOutput():
            outputs.append(x)
            return x
        case nn.Add():
            return x + extras.pop(0)
        case nn.AddInPlace():
            return extras.pop(0).add_(x)
        case nn.Bias():
            return x + module.bias.to(x.dtype)
        case nn.ConstantScale():
            return x * module.scale
        case nn.Reshape():
            return x.reshape(module.shape)
        case nn.GEGLU():
            return gated(lambda a: F.gelu(a, approximate=module.approximate), x)
        case nn.SwiGLU():
            return gated(F.silu, x)
    original = next(kind for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn"))
    return (type(module) if original is torch.nn.Module else original).forward(module, x)


def reference(model, x, *extras):
    outputs = []
    return step(model, x, list(extras), outputs), *outputs


def outcome(function, model, inputs):
    """The outputs, the inputs afterwards, and the wanted gradients of a seeded loss."""
    given = [tensor.clone() for tensor in inputs]
    outputs = function(*given)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    loss = sum(
        (y * torch.randn(y.shape, generator=generator).to(y)).sum() for y in outputs if y.is_floating_point()
    )
    leaves = [tensor for tensor in (*inputs, *model.parameters()) if tensor.requires_grad]
    grads = torch.autograd.grad(loss, leaves) if leaves and torch.is_grad_enabled() else ()
    return outputs, given, grads


def check(model, *inputs, function=None, **tolerances):
    expected = outcome(lambda *given: reference(model, *given), model, inputs)
    assert_close(outcome(model if function is None else function, model, inputs), expected, **tolerances)


def check_second_derivatives(model, *inputs):
    """The gradients of a loss, and of a penalty on them. One that PyTorch leaves out counts as zeros."""
    leaves = [tensor for tensor in (*inputs, *model.parameters()) if tensor.requires_grad]

    def derivatives(function):
        outputs = function(*(tensor.clone() for tensor in inputs))
        loss = sum(y.sin().sum() for y in (outputs if isinstance(outputs, tuple) else (outputs,)))
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        penalty = sum(grad.square().sum() for grad in first)
        return first, torch.autograd.grad(penalty, leaves, materialize_grads=True)

    if leaves:
        assert_close(derivatives(model), derivatives(lambda *given: reference(model, *given)))


def randomised(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return model


def leaf(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


def calls(model, direction):
    """The ops that the plan runs in one direction, with no word of the standard library's name."""
    found, current = [], None
    for line in model.plan().splitlines():
        if not line.startswith("    "):
            current = line.strip()
        elif current == direction and not line.lstrip().startswith(("(", "nothing")):
            found.append(line.strip().split(" = ")[0].removeprefix("dlop."))
    return found
