"""Gradients through what an op writes, and gradients that a forward makes early."""

import pytest
import torch
from torch.autograd import grad
from torch.testing import assert_close


def turned(x, angle):
    return torch.view_as_real(
        torch.view_as_complex(x.contiguous()) * torch.polar(torch.ones_like(angle), angle)
    )


@pytest.mark.parametrize("part", [..., 1], ids=["whole", "view"])
def test_a_write_has_a_gradient(real, compiled, part):
    angle = torch.randn(3)

    def ours(x):
        hidden = x * 2
        real.rope(hidden[part] if part == 1 else hidden, angle)
        real.exponentiate(hidden)
        return (hidden * x).sum()

    def theirs(x):
        hidden = x * 2
        hidden[part] = turned(hidden[part], angle)
        return (hidden.exp() * x).sum()

    x = torch.randn(2, 3, 2, requires_grad=True)
    expected = grad(theirs(x), x)[0]
    for found in grad(ours(x), x)[0], grad(compiled(ours)(x), x)[0], torch.func.grad(ours)(x):
        assert_close(found, expected)


def test_views_that_are_written_beside_others(ops):
    x = torch.randn(4, requires_grad=True)
    hidden = x * 1
    ops("real").swap(hidden[:2], hidden[2:])
    assert_close(hidden, x.roll(2))
    assert grad(hidden, x, torch.arange(4.0))[0].tolist() == [2, 3, 0, 1]


@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True), (False, False)])
def test_a_forward_learns_which_gradients_are_needed(real, compiled, needs):
    x, w = (torch.randn(3, requires_grad=each) for each in needs)
    for dot in real.dot, compiled(lambda x, w: real.dot(x, w)):
        loss, made = dot(x, w)
        assert made == needs[0] + 2 * needs[1]
        if any(needs):
            pairs = [pair for pair, each in zip(((x, w), (w, x)), needs, strict=True) if each]
            assert_close(grad(loss, [own for own, _ in pairs]), [other for _, other in pairs])
    with torch.no_grad():
        assert real.dot(x, w)[1] == 0


def test_a_transform_gets_every_early_gradient(real):
    x, w = torch.randn(2, 3), torch.randn(3, requires_grad=True)
    assert_close(grad(torch.vmap(lambda w: real.dot(x[0], w)[0])(w[None]).sum(), w)[0], x[0])
    assert_close(torch.vmap(torch.func.grad(lambda w, x: real.dot(x, w)[0]), (None, 0))(w, x), x)
