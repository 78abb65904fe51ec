import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

import dlop


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: jvp(f, (x,), (x.flip(0),)),
        jacfwd,
        lambda f: hessian(lambda x: f(x).prod()),
        lambda f: vmap(jacfwd(grad(f))),
    ],
)
def test_forward_mode_agrees_with_pytorchs(real, transform):
    x = torch.randn(3)
    assert_close(transform(lambda x: real.sine(x * x))(x), transform(lambda x: torch.sin(x * x))(x))


def test_the_gradient_of_dual_tensors_has_a_tangent(real):
    x, angle = torch.randn(3, 2, requires_grad=True), torch.randn(3)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones(3, 2))
        (slope,) = torch.autograd.grad(real.sine(dual).sum(), dual)
        assert_close(tuple(forward_ad.unpack_dual(slope)), (x.cos(), -x.sin()))
        real.rope(turned := dual * 2, angle)
        with pytest.raises(
            dlop.Error, match="rope: has no forward-mode derivative, since it writes an input"
        ):
            turned.sum().backward()


def test_a_tangent_through_a_write(real):
    def turn(x):
        hidden = x * 2
        real.rope(hidden, angle)
        return hidden

    angle, x = torch.randn(3), torch.randn(3, 2)
    assert_close(jacfwd(turn)(x), jacrev(turn)(x))
    with forward_ad.dual_level():
        assert_close(
            tuple(forward_ad.unpack_dual(turn(forward_ad.make_dual(x, x.flip(0))))),
            (turn(x), turn(x.flip(0))),
        )
        with pytest.raises(dlop.Error, match=r"rope: has no forward-mode .* takes no tangent of 'angle'"):
            real.rope(x, forward_ad.make_dual(angle, angle))


def test_a_hessian_through_a_saved_output_is_never_zero(real):
    x = torch.tensor([1.0])
    assert_close(jacfwd(real.exp)(x), x.exp()[None])
    with pytest.raises(
        dlop.Error, match=r"exp_backward: .* the tangent op of exp gives no tangent of 'slope'"
    ):
        hessian(lambda x: real.exp(x).sum())(x)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_forward_mode_inside_a_compiled_function(real, backend):
    def slope(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(real.sine(forward_ad.make_dual(x, x * 2)) + x).tangent

    torch.compiler.reset()
    x = torch.randn(3)
    assert_close(torch.compile(slope, backend=backend, fullgraph=True)(x), x.cos() * x * 2)


def test_an_op_that_gives_only_integers_needs_no_tangent_op(ops):
    x = torch.tensor([0.0, 2, 3])
    _, tangent = jvp(lambda x: x[ops("basics").nonzero(x)], (x,), (x + 1,))
    assert tangent.tolist() == [3, 4]
