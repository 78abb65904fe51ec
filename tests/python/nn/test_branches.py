"""Extra inputs and outputs, and writes in place."""

import weakref

import numpy as np
import pytest
import torch
from nn_reference import check, leaf, outcome, reference
from torch.testing import assert_close

import dlop
from dlop import nn
from dlop.nn._steps.stage import STANDARD


@pytest.fixture
def model(place):
    return nn.Sequential(nn.MakeExtraOutput(), nn.Linear(8, 8), nn.AddInPlace()).to(place)


def test_the_sum_goes_into_the_extra_input_in_one_node(model, place):
    x, linear_out = leaf(4, 8, device=place), leaf(4, 8, device=place) * 1
    expected = linear_out + torch.nn.functional.linear(x, model[1].weight, model[1].bias)
    y, linear_in = model(x, linear_out)
    assert y is linear_out
    assert linear_in.data_ptr() == x.data_ptr()
    assert y.grad_fn is linear_in.grad_fn
    assert y.grad_fn.name() == "SequentialBackward"
    assert_close(y, expected)


def test_a_backward_leaves_the_gradients_that_it_is_given_alone():
    model, x = nn.Sequential(nn.MakeExtraOutput(), nn.Linear(8, 8), nn.GELU()), leaf(4, 8)
    given = [torch.full((4, 8), 3.0), torch.full((4, 8), 3.0)]
    torch.autograd.backward(model(x), given)
    assert_close(given, [torch.full((4, 8), 3.0)] * 2)
    assert_close(x.grad, torch.autograd.grad(sum(reference(model, x)).sum() * 3, x)[0])


def test_overwriting_what_a_backward_needs_is_pytorchs_error():
    first = nn.Sequential(nn.LayerNorm(8), nn.MakeExtraOutput(), nn.Linear(8, 8))
    y = nn.Sequential(nn.Linear(8, 8), nn.AddInPlace())(*first(leaf(4, 8)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("last", [[], [nn.Reshape([-1])]], ids=["same", "reshaped"])
def test_a_write_to_an_output_is_noticed_only_if_it_matters(last):
    y = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), *last)(leaf(4, 8))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.mul_(2).sum().backward()
    model, x = nn.Sequential(nn.Linear(8, 8), *last), leaf(4, 8)
    model(x).mul_(2).sum().backward()
    assert_close(x.grad, 2 * model[0].weight.sum(0).expand(4, 8))


def test_a_write_without_grad_is_noticed_too():
    saved = leaf(4, 8).exp()
    with torch.no_grad():
        nn.AddInPlace()(torch.ones(4, 8), saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_a_leaf_that_requires_grad_is_not_written(model, place):
    target = leaf(4, 8, device=place)
    before = target.clone()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        model(leaf(4, 8, device=place), target)
    assert torch.equal(target, before)


def test_the_target_may_be_a_view(model, place):
    def through(function):
        def run(x, whole):
            return (*function(x, whole[1:5, ::2]), whole * 1)

        return run

    inputs = leaf(4, 8, device=place), leaf(6, 16, device=place)
    expected = outcome(through(lambda *given: reference(model, *given)), model, inputs)
    assert_close(outcome(through(model), model, inputs), expected)
    with torch.no_grad():
        assert_close(outcome(through(model), model, inputs)[:2], expected[:2])


@pytest.mark.parametrize("way", ["fused", "unfused", "view", "compiled"])
def test_the_target_may_be_the_input(way):
    model = nn.Sequential(nn.Linear(8, 8), nn.AddInPlace(), fuse=way != "unfused")
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if way == "compiled" else model
    x = leaf(4, 8)
    h = (x * 1)[:] if way == "view" else x * 1
    actual = torch.autograd.grad(run(h, h).square().sum(), [x, *model.parameters()])
    y = x + torch.nn.functional.linear(x, *model.parameters())
    assert_close((h, actual), (y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])))


@pytest.mark.parametrize("viewed", [False, True])
def test_a_target_that_would_have_to_grow_is_refused(viewed):
    target = torch.zeros(16)[:8] if viewed else torch.zeros(8)
    with pytest.raises(RuntimeError, match=r"broadcast|must be"):
        nn.Sequential(nn.Linear(8, 8), nn.AddInPlace())(torch.ones(4, 8), target)
    assert not target.any()


def test_branches_keep_their_order_across_ordinary_and_nested_modules(place):
    model = nn.Sequential(
        nn.MakeExtraOutput(),
        nn.Linear(8, 8),
        nn.AddInPlace(),
        nn.ConstantScale(2),
        torch.nn.Tanh(),
        nn.Sequential(
            nn.Add(), nn.MakeExtraOutput(), nn.Sequential(nn.GELU(), nn.MakeExtraOutput(), fuse=False)
        ),
        nn.Add(),
        nn.MakeExtraOutput(),
    ).to(place)
    check(model, *(leaf(4, 8, device=place) for _ in range(4)))


def test_an_extra_output_may_go_unused(model, place):
    x = leaf(4, 8, device=place)
    model(x, torch.zeros_like(x))[0].sum().backward()
    assert_close(x.grad, model[1].weight.sum(0).expand(4, 8))


def test_cross_attention_takes_keys_and_values_as_extra_inputs(plugin):
    attention = nn.Op(plugin("attention").cross_attention)
    attention.reference = lambda *qkv: [torch.nn.functional.scaled_dot_product_attention(*qkv)]
    model = nn.Sequential(
        nn.MakeExtraOutput(), nn.LayerNorm(8), nn.Linear(8, 4), attention, nn.Linear(6, 8), nn.Add()
    )
    # The keys serve the whole batch, so their gradient is a sum.
    inputs = leaf(2, 5, 8), leaf(1, 7, 4), leaf(2, 7, 6), leaf(2, 5, 8)
    check(model, *inputs, atol=1e-5, rtol=1e-4)
    y, residual = model(*inputs)
    assert y.grad_fn is residual.grad_fn


def test_an_op_may_own_tensors_and_give_integers(plugin, fusing):
    weight = torch.nn.Parameter(torch.randn(4, 3))
    layer = nn.Op(plugin("gemm_relu").gemm_relu, b=weight, bias=torch.ones(3))
    layer.reference = lambda x: [(x @ weight + 1).relu()]
    split = nn.Op(fusing.split)
    split.reference = lambda x: [x.abs(), torch.where(x < 0, -1, 1)]
    model = nn.Sequential(split, layer)
    assert list(model.state_dict()) == ["1.b", "1.bias"]
    check(model, leaf(5, 4))


def test_an_attribute_may_be_an_array():
    assert nn.Op(STANDARD.reshape, shape=np.array([3, 2]))(torch.ones(6)).shape == (3, 2)


def test_an_optional_input_is_extra_only_if_asked(plugin):
    a, b, bias = torch.randn(2, 3), torch.randn(3, 4), torch.randn(4)
    gemm_relu = plugin("gemm_relu").gemm_relu
    assert_close(nn.Op(gemm_relu)(a, b), (a @ b).relu())
    assert_close(nn.Op(gemm_relu, bias=...)(a, b, bias), (a @ b + bias).relu())


def test_an_op_that_no_step_can_hold_runs_by_itself(basics):
    model = nn.Sequential(nn.ReLU(), nn.Op(basics.nonzero))
    assert model(torch.tensor([-1.0, 5, 0, 7])).tolist() == [1, 3]


def test_an_op_with_no_backward_raises_when_differentiated(fusing):
    y = nn.Sequential(nn.Linear(4, 4), nn.Op(fusing.negate))(torch.ones(4))
    with pytest.raises(dlop.Error, match=r"negate \(stage 1\): it has no backward"):
        y.sum().backward()
    after = nn.Sequential(nn.Op(fusing.negate), nn.Linear(4, 4))
    after(torch.ones(4)).sum().backward()
    assert torch.equal(after[1].weight.grad, -torch.ones(4, 4))


def test_a_backward_frees_what_it_saved():
    packed = []

    def pack(tensor):
        packed.append(weakref.ref(box := tensor.detach()))
        return box

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Dropout(), nn.ConstantScale(2))(leaf(3, 4))
    assert len(packed) == 3  # x, the weight, and GELU's input
    y.sum().backward()
    assert [each() for each in packed] == [None] * 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: m(x), r"Sequential: it takes 'input' and 1 extra input\(s\); got 0"),
        (lambda m, x: m(x, 3), "Sequential: extra input 0 must be a tensor; got int"),
        (lambda m, x: m(x.numpy(), x), "Sequential: 'input' must be a tensor; got ndarray"),
        (
            lambda m, x: m(x[:, :5], x),
            r"linear \(stage 1\): 'weight' must be f32\[N, K=5\], since 'x' is f32\[4, 5\]",
        ),
        (lambda m, x: m(x.double(), x), r"linear \(stage 1\): 'weight' must be f64"),
        (lambda m, x: m(x, x[:1].expand(4, 8).detach()), "is written, so its elements must not share memory"),
        (
            lambda m, x: nn.Sequential(nn.GELU("fast")),
            "gelu: 'approximate' must be 'none' or 'tanh'; got 'fast'",
        ),
        (lambda m, x: nn.Sequential(nn.ConstantScale("2")), "'scale' must be"),
        (lambda m, x: nn.Op(len), "Op: 'op' must be an op of a library"),
        (lambda m, x: nn.Op(STANDARD.scale, by=2), "Op: scale takes scale; got 'by'"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(call, message):
    model = nn.Sequential(nn.MakeExtraOutput(), nn.Linear(8, 8), nn.AddInPlace())
    x = torch.ones(4, 8)
    with torch.no_grad(), pytest.raises(dlop.ArgumentError, match=message):
        call(model, x)
    assert torch.equal(x, torch.ones(4, 8))
