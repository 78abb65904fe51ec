import pytest
import torch
import torch.nn.functional as F
from standard_ops.reference import ACTIVATIONS, assert_near, exact, exact_gradients, random

import dlop


@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (0,)], ids=str)
@pytest.mark.parametrize("biased", [True, False])
def test_linear(ops, dtype, leading, biased):
    *inputs, grad = random(dtype, (*leading, 19), (7, 19), (7,) if biased else None, (*leading, 7))
    assert_near(ops.linear(*inputs), exact(F.linear, *inputs), dtype)
    assert_near(ops.linear.vjp(*inputs, grad), exact_gradients(F.linear, inputs, grad), dtype)


def test_linear_with_no_input_features_gives_its_bias(ops):
    x, weight, bias = random(torch.float32, (2, 0), (3, 0), (3,))
    assert torch.equal(ops.linear(x, weight, bias), bias.expand(2, 3))


@pytest.mark.parametrize("shape", [(7,), (3, 5, 24), (300, 264), (700, 3), (0, 4), (4, 0)], ids=str)
def test_bias(ops, dtype, shape):
    x, bias, grad = random(dtype, shape, shape[-1:], shape)
    assert torch.equal(ops.bias(x, bias), x + bias)
    assert_near(ops.bias.vjp(x, bias, grad), exact_gradients(torch.add, [x, bias], grad), dtype)


@pytest.mark.slow_to_simulate
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_linear_and_activation(ops, dtype, name):
    inputs = random(dtype, (2, 3, 16), (24, 16), (24,))
    y, before = getattr(ops, f"linear_{name}")(*inputs)
    assert_near(before, exact(F.linear, *inputs), dtype)
    assert_near(y, exact(ACTIVATIONS[name], before), dtype)


@pytest.mark.parametrize("scale", [1, -0.5])
@pytest.mark.parametrize("biased", [True, False])
def test_linear_and_add(ops, dtype, scale, biased):
    x, weight, bias, other = random(dtype, (2, 3, 16), (8, 16), (8,) if biased else None, (2, 3, 8))
    expected = exact(F.linear, x, weight, bias) * scale + other
    kept = other.clone()
    assert_near(ops.linear_add(x, weight, bias, other, scale), expected, dtype)
    assert torch.equal(other, kept)
    ops.linear_add(x, weight, bias, kept, scale, out=kept)
    ops.linear_add_in_place(x, weight, bias, other, scale, out=other)
    assert_near([kept, other], [expected, expected], dtype)


def test_linear_adds_onto_a_broadcast_tensor_and_onto_its_own_input(ops):
    x, weight, other = random(torch.float32, (2, 3, 8), (8, 8), (3, 8))
    product = exact(F.linear, x, weight)
    assert_near(ops.linear_add(x, weight, None, other), product + other, torch.float32)
    expected = product + x
    ops.linear_add_in_place(x, weight, None, x, out=x)
    assert_near(x, expected, torch.float32)


def test_linear_backward_and_add(ops, dtype):
    *inputs, grad, extra = random(dtype, (2, 3, 16), (8, 16), (8,), (2, 3, 8), (2, 3, 16))
    expected = exact_gradients(F.linear, inputs, grad)
    expected[0] += extra
    assert_near(ops.linear_add_backward(grad, *inputs[:2], extra), expected, dtype)
    assert_near(ops.linear_add_backward(grad, *inputs[:2], extra, out=(extra, None, None)), expected, dtype)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(3, 5, 7), (37, 264), (0, 8)], ids=str)
def test_activation_and_bias_backward(ops, dtype, name, shape):
    x, grad = random(dtype, shape, shape)
    (expected,) = exact_gradients(ACTIVATIONS[name], [x], grad)
    kept = F.relu(x) if name == "relu" else x
    grad_x, grad_bias = getattr(ops, f"{name}_bias_backward")(grad, kept, out=(grad, None))
    assert_near(grad_x, expected, dtype)
    assert_near(grad_bias, grad_x.double().flatten(0, -2).sum(0), dtype)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("adds", [True, False])
def test_activation_and_linear_backward(ops, dtype, name, adds):
    *inputs, before, grad, extra = random(
        dtype, (6, 16), (8, 16), (8,), (6, 8), (6, 8), (6, 16) if adds else None
    )
    kept = F.relu(before) if name == "relu" else before
    *got, grad_before = getattr(ops, f"{name}_linear_backward")(grad, kept, *inputs[:2], extra)
    assert_near([grad_before], exact_gradients(ACTIVATIONS[name], [before], grad), dtype)
    expected = exact_gradients(F.linear, inputs, grad_before)
    expected[0] += extra if adds else 0
    assert_near(got, expected, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_a_block_in_the_rarer_dtypes(standard, dtype):
    x, weight, bias = random(dtype, (5, 24), (16, 24), (16,))
    y = standard.linear_silu(standard.layer_norm(x, normalized_shape=[24]), weight, bias)[0]
    expected = exact(lambda x, *layer: F.silu(F.linear(F.layer_norm(x, [24]), *layer)), x, weight, bias)
    assert_near(y, expected, dtype, roundings=4)


def test_a_wrong_weight_is_named(standard):
    with pytest.raises(dlop.ArgumentError) as refusal:
        standard.linear(torch.ones(2, 3), torch.ones(4, 5))
    assert str(refusal.value) == "linear: 'weight' must be f32[N, K=3], since 'x' is f32[2, 3]; got f32[4, 5]"
