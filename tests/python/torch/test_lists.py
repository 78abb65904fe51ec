"""Several lists, counted lists and optional attributes."""

import pytest
import torch
from torch.autograd import grad
from torch.testing import assert_close

import dlop


def tensors(*shapes, **options):
    return [torch.randn(shape, **options) for shape in shapes]


@pytest.mark.parametrize("how", ["eager", "compiled", "exported"])
def test_an_optimiser_step(real, compiled, how):
    class Step(torch.nn.Module):
        def forward(self, ws, gs):
            real.sgd_any(ws, gs, 0.5)
            return ws[0] * 2

    ws, gs = tensors((2, 3), (), (4,)), tensors((2, 3), (), (4,))
    expected = [w - 0.5 * g for w, g in zip(ws, gs, strict=True)]
    step = compiled(Step()) if how == "compiled" else Step()
    if how == "exported":
        step = torch.export.export(step, ([w.clone() for w in ws], gs)).run_decompositions().module()
    assert_close([step(ws, gs), *ws], [expected[0] * 2, *expected])
    assert all(w._version > 0 for w in ws)
    assert real.sgd([], [], 0.5) is None


def test_lists_differentiate_map_and_compile(real, compiled):
    def ours(xs, ws, x):
        return sum(
            y.square().sum() for y in (*real.products(xs, ws), real.chunk(x, 3)[1], *real.split(x, [1, 5]))
        )

    def theirs(xs, ws, x):
        return sum(y.square().sum() for y in (*map(torch.mul, xs, ws), x.chunk(3, -1)[1], x))

    xs, ws, (x,) = (
        tensors(*shapes, requires_grad=True) for shapes in ([(2,), (3, 4)], [(2,), (3, 4)], [(2, 6)])
    )
    for function in ours, compiled(ours):
        assert_close(grad(function(xs, ws, x), [*xs, *ws, x]), grad(theirs(xs, ws, x), [*xs, *ws, x]))
    assert_close(torch.vmap(lambda x: real.chunk(x, 2))(x), list(x.chunk(2, -1)))
    assert_close(torch.vmap(lambda x: real.products([x, x], [x, x]))(x), [x * x] * 2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, lambda: torch.autocast("cpu")])
def test_lists_of_two_lengths_are_refused(real, mode):
    with (
        mode(),
        pytest.raises(dlop.ArgumentError, match="products: 'ws' must have 1 arrays, as 'xs' has; got 3"),
    ):
        real.products(tensors(2, requires_grad=True), tensors(2, 2, 2))


def test_optional_attributes(real, compiled):
    x = torch.tensor([-2.0, 3, 9], requires_grad=True)
    for named in {}, {"lo": 0}, {"lo": -1.5, "hi": None}:
        expected = x.clamp(named.get("lo"), named.get("hi", 6))
        for clamp in real.clamp, compiled(lambda x, **named: real.clamp(x, **named)):
            torch.compiler.reset()
            y = clamp(x, **named)
            assert_close((y, *grad(y.sum(), x)), (expected, (expected == x).float()))
    with torch.autocast("cpu"):
        assert real.given(x[0]).tolist() == [-1] * 5
    assert real.given(x[0], 0, False, "b", torch.half, []).tolist() == [0, 0, 1, 2, 0]
