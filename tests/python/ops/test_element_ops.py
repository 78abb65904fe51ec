import philox_reference
import pytest
import torch
from standard_ops.reference import ACTIVATIONS, assert_near, exact, exact_gradients, random

import dlop
from dlop.random import Key

NAMES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}


@pytest.mark.slow_to_simulate
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(ops, dtype, name):
    x = torch.cat([torch.linspace(-6, 6, 201), torch.tensor([0, -200, torch.nan])]).to(dtype)
    (grad,) = random(dtype, x.shape)
    op, function = getattr(ops, name), ACTIVATIONS[name]
    assert_near(op(x), exact(function, x), dtype)
    assert_near([op.vjp(x, grad)], exact_gradients(function, [x], grad), dtype)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_slope_far_from_zero_is_zero_or_one(ops, name):
    x = torch.tensor([1e14, 1e19, -1e14, -1e19])
    assert torch.equal(getattr(ops, name).vjp(x, torch.ones_like(x)), (x > 0).float())


@pytest.mark.slow_to_simulate
@pytest.mark.parametrize(
    ("name", "activation"), [("geglu", "gelu"), ("geglu_tanh", "gelu_tanh"), ("swiglu", "silu")]
)
def test_gated_activation(ops, dtype, name, activation):
    def function(x):
        return ACTIVATIONS[activation](x[..., :19]) * x[..., 19:]

    x, grad = random(dtype, (2, 3, 38), (2, 3, 19))
    expected = exact_gradients(function, [x], grad)
    assert_near(getattr(ops, name)(x), exact(function, x), dtype)
    assert_near([getattr(ops, name).vjp(x, grad)], expected, dtype)
    assert_near([getattr(ops, f"{name}_backward")(grad, x, out=x)], expected, dtype)


def test_scale(ops, dtype):
    x, grad = random(dtype, (3, 7), (3, 7))
    assert_near(
        [ops.scale(x, 0.3), ops.scale.vjp(x, grad, scale=0.3)], [x.double() * 0.3, grad.double() * 0.3], dtype
    )


@pytest.mark.parametrize("shape", [(3, 7), (7,), (3, 1)], ids=str)
def test_sums_broadcast(ops, dtype, shape):
    x, other, grad = random(dtype, shape, (3, 7), (3, 7))
    total, expected = x + other, exact_gradients(torch.add, [x, other], grad)
    assert torch.equal(ops.add(x, other), total)
    assert_near(ops.add.vjp(x, other, grad), expected, dtype)
    ops.add_in_place(x, other, out=other)
    assert torch.equal(other, total)


def test_add_in_place_gives_its_own_input_even_if_that_has_gaps(standard):
    x, other = random(torch.float32, (3, 4), (3, 4))
    assert standard.add_in_place(x, other).data_ptr() == other.data_ptr()
    other = torch.randn(4, 3).T
    total = x + other
    assert torch.equal(standard.add_in_place(x, other), total)
    assert torch.equal(other, total)


def test_views_share_memory(standard):
    x, grad, extra = random(torch.float32, *[(2, 6)] * 3)
    views = [*standard.make_extra_output(x), *standard.add_backward(x), standard.reshape(x, [3, -1, 2])]
    assert [view.data_ptr() for view in views] == [x.data_ptr()] * 5
    assert torch.equal(views[-1], x.reshape(3, 2, 2))
    assert torch.equal(standard.reshape.vjp(x, grad.flatten(), shape=[-1]), grad)
    assert torch.equal(standard.make_extra_output.vjp(x, grad, extra), grad + extra)
    assert standard.reshape.infer(("f32", ("N", 6)), shape=[-1, 6]).shape[1] == 6


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([5, -1], "must hold the 12 elements of 'x'; got [5, -1]"),
        ([13], "must hold the 12 elements of 'x'; got [13]"),
        ([-1, -1], "must hold sizes and at most one -1; got a second -1"),
        ([-2, 6], "must hold sizes and at most one -1; got -2"),
        ([-1, 0], "must not hold both -1 and 0"),
    ],
)
def test_reshape_refuses(standard, shape, message):
    with pytest.raises(dlop.ArgumentError) as refusal:
        standard.reshape(torch.ones(2, 6), shape)
    assert str(refusal.value) == f"reshape: 'shape' {message}"


@pytest.mark.parametrize("p", [0, 0.3, 1])
@pytest.mark.parametrize("first", [0, 3])
def test_dropout_and_its_gradient_keep_the_elements_whose_uniform_reaches_p(ops, dtype, p, first):
    x, grad = random(dtype, (1111,), (1111,))
    kept = torch.from_numpy(philox_reference.uniform(philox_reference.bits(5, 8, first, 1111))).double() >= p
    got = [ops.dropout(x, p, key=Key(5, 8, first)), ops.dropout.vjp(x, grad, p=p, key=Key(5, 8, first))]
    assert_near(got, [torch.where(kept, one.double() / (1 - p), 0) for one in (x, grad)], dtype)


@pytest.mark.parametrize("target", NAMES, ids=str)
@pytest.mark.parametrize("skipped", [0, 1])
def test_cast(ops, dtype, target, skipped):
    x = torch.cat([torch.randn(99), torch.tensor([1e-7, 7e4, torch.inf, torch.nan])]).to(dtype)[skipped:]
    (grad,) = random(target, x.shape)
    names = {"source": NAMES[dtype], "target": NAMES[target]}
    torch.testing.assert_close(ops.cast(x, **names), x.to(target), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(ops.cast.vjp(x, grad, **names), grad.to(dtype))
