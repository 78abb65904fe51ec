"""What users register on an operator takes effect, as it does on PyTorch's own."""

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")


# One operator is its own primitive, one hides a saved output, and one draws a key.
CALLS = {
    "basics.square": lambda op, x: op(x),
    "attention.cross_attention": lambda op, x: op(x, x.detach(), x.detach()),
    "dropout.dropout": lambda op, x: op(x, 0.25),
}


@pytest.fixture(params=CALLS)
def subject(request, plugin, ops):
    library, name = request.param.split(".")
    operator = getattr(ops(library), name)
    with torch.library._scoped_library(operator.default.namespace, "FRAGMENT") as owner:
        yield operator.default, plugin(library)[name], CALLS[request.param], owner


def test_register_autograd(subject, compiled):
    operator, direct, call, owner = subject
    x = torch.rand(3, 2, requires_grad=True)

    def backward(ctx, grad):
        return 7 * grad, *[None] * (len(ctx.needs_input_grad) - 1)

    torch.library.register_autograd(operator, backward, lib=owner)
    for function in operator, direct, compiled(lambda *arguments: operator(*arguments)):
        assert torch.autograd.grad(call(function, x).sum(), x)[0].equal(torch.full((3, 2), 7.0))


def test_register_autocast(subject):
    operator, direct, call, owner = subject
    torch.library.register_autocast(operator, "cpu", torch.float64, lib=owner)
    try:
        with torch.autocast("cpu"):
            assert [call(each, torch.rand(3, 2)).dtype for each in (operator, direct)] == [torch.float64] * 2
    finally:
        operator.py_kernels.pop(torch.DispatchKey.AutocastCPU)
