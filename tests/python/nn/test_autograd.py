"""What a fused step tells autograd, what it keeps for the backward, and what it hands back."""

import pytest
import torch
from nn_reference import check, leaf, reference
from torch.testing import assert_close

from dlop import nn


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("shapes", [[(4, 2), (8,)], [(4, 2), (4, 2), (8,)], [(2, 4), (4, 2), (8,)]], ids=str)
def test_leaves_never_share_a_gradients_memory(shapes):
    modules = [module for shape in shapes[1:] for module in (nn.Reshape(shape), nn.Add())]
    for last in nn.ConstantScale(1), nn.Reshape([2, 2, 2]):
        model, leaves = nn.Sequential(*modules, last), [leaf(*shape) for shape in shapes]
        for _ in range(2):
            (model(*leaves) * 3).sum().backward()
        assert_close([each.grad for each in leaves], [torch.full(shape, 6.0) for shape in shapes])


@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["eager", "compiled"])
def test_a_branch_that_leaves_before_anything_trainable_needs_no_grad(wrap):
    model = nn.Sequential(
        nn.MakeExtraOutput(), nn.AddInPlace(), nn.MakeExtraOutput(), nn.Linear(4, 4), nn.MakeExtraOutput()
    )
    x, total, run = torch.randn(3, 4), torch.zeros(3, 4), wrap(model)
    for _ in range(2):
        outputs = run(x, total)
        assert [each.requires_grad for each in (total, *outputs)] == [False, True, False, False, True]
        outputs[0].sum().backward()
    assert_close(model[3].weight.grad, 3 * x.sum(0).expand(4, 4))


def kept_bytes(function, x, model):
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(x)
    for parameter in model.parameters():
        sizes.pop(parameter.data_ptr(), None)
    return sum(sizes.values())


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("frozen", ["nothing", "weight", ""], ids=["none", "weights", "all"])
def test_it_keeps_no_more_than_pytorch_does(frozen, fuse, place):
    layers = nn.LayerNorm(8), nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)
    model, x = nn.Sequential(*layers, fuse=fuse).to(place), leaf(64, 8, device=place)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith(frozen))
    assert 0 < kept_bytes(model, x, model) <= kept_bytes(lambda x: reference(model, x), x, model)
    check(model, x, atol=1e-4, rtol=1e-4)


def test_a_frozen_layer_compiles():
    model = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 3)).requires_grad_(False)
    check(model, leaf(4, 6), function=compiled(model))


@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("nested", [False, True])
def test_what_only_an_unused_output_depends_on_gets_no_gradient(wrap, nested):
    rest = nn.Add(), nn.Linear(4, 4), nn.GELU()
    model = nn.Sequential(
        nn.Linear(4, 4), nn.SiLU(), nn.MakeExtraOutput(), *([torch.nn.Identity()] * nested), *rest
    )
    x, other = leaf(3, 4), torch.full((3, 4), torch.inf, requires_grad=True)
    leaves = [x, other, *model.parameters()]
    got, expected = (
        torch.autograd.grad(branch(x, other).sum(), leaves, allow_unused=True)
        for branch in (wrap(lambda *given: model(*given)[1]), lambda *given: reference(model, *given)[1])
    )
    assert [each is None for each in got] == [False, True, False, False, True, True]
    assert_close(got, expected)
