"""A number that changes does not recompile."""

import io

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close

import dlop


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def backend(request):
    torch.compiler.reset()
    return CompileCounterWithBackend(request.param)


def test_a_step_and_a_rate(real, backend):
    def step(w, x, count, lr):
        real.sgd([w], [x.detach()], lr)
        return real.clamp(real.decay(x, count, lr=lr / 2), hi=lr * 100)

    fast, x, w = (
        torch.compile(step, backend=backend, fullgraph=True),
        torch.rand(3, requires_grad=True),
        torch.zeros(3),
    )
    for count in range(1, 13):
        lr, before = 0.1 * count**2, w.clone()
        y = fast(w, x, count, lr)
        assert_close((y, w), (x * lr / 2 / count, before - lr * x))
        assert_close(torch.autograd.grad(y.sum(), x)[0], torch.full((3,), lr / 2 / count))
    assert backend.frame_count == 2  # PyTorch takes each number to be fixed until it has seen it change


def test_an_op_that_writes_and_gives_a_list(real, backend):
    """PyTorch's compiler cannot make such an operator functional by itself."""

    def step(x, state, by):
        hidden = x * 1
        first, _, old = real.rescale([hidden[0], hidden[1, 1:], state], by)
        return hidden * first + old.detach()

    def reference(x, state, by):
        return torch.cat([x[0] * by, x[1, :1], x[1, 1:] * by]).view(2, 3) * x[0, 0] + state[0]

    fast, x = torch.compile(step, backend=backend, fullgraph=True), torch.rand(2, 3, requires_grad=True)
    for by in 2.0, 0.5, 3.0, 1.5:
        state = torch.rand(4)
        expected = reference(x, before := state.clone(), by)
        assert_close((y := fast(x, state, by), state), (expected, before * by))
        assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x))
    assert backend.frame_count == 2


def test_the_items_of_a_list_that_counts_outputs_stay_symbolic(real, backend):
    def halves(split, x):
        first, rest = split(x, [1, x.shape[0] - 1])
        return first * rest

    fast = torch.compile(lambda x: halves(real.split, x), backend=backend, fullgraph=True, dynamic=True)
    for size in 4, 6, 9:
        x = torch.rand(size, requires_grad=True)
        y, expected = fast(x), halves(torch.split, x)
        assert_close((y, torch.autograd.grad(y.sum(), x)), (expected, torch.autograd.grad(expected.sum(), x)))
    assert backend.frame_count == 1


@pytest.mark.parametrize("route", ["direct", "tracked", "operator"])
def test_a_tensor_stands_for_its_number(plugin, ops, route):
    decay = (ops if route == "operator" else plugin)("real").decay
    x = torch.ones((), requires_grad=route == "tracked")
    for lr in torch.tensor(3.0), torch.tensor([3.0]), torch.tensor(3), torch.tensor(3.0).bfloat16():
        assert decay(x, torch.tensor(2), lr) == 1.5
    for step, lr, message in (
        (torch.tensor(2.5), 1.0, r"'step' must be one int; got a torch.float32 tensor of shape \[\]"),
        (torch.tensor(True), 1.0, "'step' must be one int; got a torch.bool"),
        (1, torch.tensor(1j), "'lr' must be one float; got a torch.complex64"),
        (1, torch.ones(2), r"'lr' must be one float; got a torch.float32 tensor of shape \[2\]"),
        (1, torch.ones((), requires_grad=True), "'lr' must be a number; got a tensor that needs a gradient"),
    ):
        with pytest.raises(dlop.ArgumentError, match=f"decay: {message}"):
            decay(x, step, lr)
    with forward_ad.dual_level(), pytest.raises(dlop.ArgumentError, match="decay: 'lr' must be a number"):
        decay(x, 1, forward_ad.make_dual(torch.ones(()), torch.ones(())))


def test_a_rate_may_be_a_tensor(ops, backend):
    decay = ops("real").decay
    fast = torch.compile(lambda x, lr: decay(x, 2, lr), backend=backend, fullgraph=True)
    assert [fast(torch.ones(()), torch.tensor(lr)).item() for lr in (1.0, 3.0)] == [0.5, 1.5]
    assert backend.frame_count == 1


def test_numbers_from_numpy_or_from_a_tensor_of_ints(real, backend):
    fast = torch.compile(lambda x, step, lr: real.decay(x, step.item(), lr), backend=backend, fullgraph=True)
    for step, lr in (1, 0.5), (2, 3.0), (4, 1.0):
        assert fast(torch.ones(()), torch.tensor(step), np.float64(lr)) == lr / step
    assert backend.frame_count <= 2


def test_an_op_whose_operator_is_hidden(ops, backend):
    """As that of a random op is, or of one with a saved output. Compiled code must be able to name it."""
    dropout, x = ops("dropout").dropout, torch.ones(100, requires_grad=True)
    fast = torch.compile(lambda x, p: dropout(x, p), backend=backend, fullgraph=True, dynamic=True)
    for p in 0.5, 0.75:
        y = fast(x, p)
        assert y.unique().tolist() == [0, 1 / (1 - p)]
        assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert backend.frame_count == 1


def test_a_size_stays_symbolic(real, backend):
    class Model(torch.nn.Module):
        def forward(self, x):
            return real.decay(real.head(x, x.shape[0] - 3), x.shape[0], 1 / x.shape[0])

    exported = torch.export.export(
        Model(), (torch.ones(7, 2),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    torch.export.save(exported, stored := io.BytesIO())
    stored.seek(0)
    models = (
        torch.compile(Model(), backend=backend, fullgraph=True, dynamic=True),
        torch.export.load(stored).module(),
    )
    for size in 7, 9, 12:
        x = torch.rand(size, 2, requires_grad=True)
        for model in models:
            y, expected = model(x), x[:-3] / size**2
            assert_close(
                (y, torch.autograd.grad(y.sum(), x)), (expected, torch.autograd.grad(expected.sum(), x))
            )
    assert backend.frame_count == 1


def test_a_users_own_backward_is_not_bypassed(ops, compiled):
    operator, x = ops("real").decay.default, torch.ones(2, requires_grad=True)
    with torch.library._scoped_library(operator.namespace, "FRAGMENT") as owner:
        torch.library.register_autograd(operator, lambda ctx, grad: (7 * grad, None, None), lib=owner)
        y = compiled(lambda x, step: operator(x, step, 1.0))(x, 4)
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [7, 7]


def test_vmap_does_not_hide_that_a_number_needs_a_gradient(real):
    def mapped(rates):
        return torch.vmap(lambda lr: real.decay(torch.ones(3), 1, lr))(rates).sum()

    rates = torch.tensor([2.0, 3.0])
    assert mapped(rates) == 15
    for differentiate in torch.func.grad, torch.func.jacfwd:
        with pytest.raises(dlop.ArgumentError, match="decay: 'lr' must be a number"):
            differentiate(mapped)(rates)
