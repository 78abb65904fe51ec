import pytest
import torch
import torch.nn.functional as F
from standard_ops.reference import assert_near, exact, exact_gradients, random

import dlop

LONG = pytest.mark.slow_to_simulate
NORMS = {"layer_norm": 2, "rms_norm": 1}  # and their numbers of parameters


def reference(name, shape):
    return lambda x, *parameters: getattr(F, name)(x, shape, *parameters, eps=1e-3)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        *[((), (5,)), ((2, 3), (4, 6)), ((5,), (528,)), ((2,), (263,)), ((0,), (8,))],
        *[pytest.param(*sizes, marks=LONG) for sizes in [((2,), (4096,)), ((3,), (8216,)), ((70,), (520,))]],
    ],
    ids=str,
)
def test_norm(ops, dtype, name, leading, shape):
    grad, *inputs = random(dtype, leading + shape, leading + shape, *[shape] * NORMS[name])
    op, settings = getattr(ops, name), {"normalized_shape": shape, "eps": 1e-3}
    assert_near(op(*inputs, **settings), exact(reference(name, shape), *inputs), dtype)
    assert_near(
        op.vjp(*inputs, grad, **settings), exact_gradients(reference(name, shape), inputs, grad), dtype
    )


@pytest.mark.parametrize("present", [(False, False), (True, False), (False, True)], ids=str)
def test_parameters_are_optional(ops, present):
    grad, *inputs = random(torch.float32, (4, 2, 8), (4, 2, 8), *[(2, 8) if one else None for one in present])
    settings, norm = {"normalized_shape": (2, 8), "eps": 1e-3}, reference("layer_norm", (2, 8))
    assert_near(ops.layer_norm(*inputs, **settings), exact(norm, *inputs), torch.float32)
    assert_near(
        ops.layer_norm.vjp(*inputs, grad, **settings), exact_gradients(norm, inputs, grad), torch.float32
    )


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [24, 13])
def test_half_rows_take_f32_parameters(ops, name, half, width):
    grad, x = random(half, (5, width), (5, width))
    inputs, norm = [x, *random(torch.float32, *[(width,)] * NORMS[name])], reference(name, [width])
    op, settings = getattr(ops, name), {"normalized_shape": [width], "eps": 1e-3}
    assert_near(op(*inputs, **settings), exact(norm, *inputs), half)
    got, expected = op.vjp(*inputs, grad, **settings), exact_gradients(norm, inputs, grad)
    assert_near(got[0], expected[0], half)
    assert_near(got[1:], expected[1:], torch.float32)


def test_rows_need_no_alignment(ops, dtype):
    grad, x, weight = (one[1:].view(-1, 16) for one in random(dtype, (49,), (49,), (17,)))
    inputs, norm = [x, weight[0]], reference("rms_norm", [16])
    assert_near(ops.rms_norm(*inputs, [16], 1e-3), exact(norm, *inputs), dtype)
    got = ops.rms_norm.vjp(*inputs, grad, normalized_shape=[16], eps=1e-3)
    assert_near(got, exact_gradients(norm, inputs, grad), dtype)


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone_through_autograd(standard, wanted):
    grad, *inputs = random(torch.float32, (4, 8), (4, 8), (8,), (8,))
    expected = exact_gradients(reference("layer_norm", [8]), inputs, grad)[wanted]
    inputs[wanted].requires_grad_()
    standard.layer_norm(*inputs, [8], 1e-3).backward(grad)
    assert_near(inputs[wanted].grad, expected, torch.float32)


def test_a_large_mean_does_not_swamp_the_variance(ops):
    x = torch.tensor([[9999.0, 10001.0] * 64])
    assert ops.layer_norm(x, normalized_shape=[128], eps=0).tolist() == [[-1, 1] * 64]


def test_a_nan_stays_in_its_row(ops):
    x = torch.randn(9, 16)
    x[4, 7] = torch.nan
    assert_near(ops.layer_norm(x, None, None, [16], 1e-3), exact(reference("layer_norm", [16]), x), x.dtype)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("width", [24, 13, pytest.param(8200, marks=LONG)])
def test_add_and_norm(ops, dtype, name, width):
    x, other, *parameters = random(dtype, (5, width), (5, width), *[(width,)] * NORMS[name])
    total = x + other
    expected = exact(reference(name, [width]), total, *parameters)
    y, got = getattr(ops, f"add_{name}")(x, other, *parameters, [width], 1e-3)
    assert_near(y, expected, dtype)
    assert torch.equal(got, total)
    getattr(ops, f"add_in_place_{name}")(x, other, *parameters, [width], 1e-3, out=(x, other))
    assert_near(x, expected, dtype)
    assert torch.equal(other, total)


@pytest.mark.parametrize("name", NORMS)
def test_norm_backward_and_add(ops, dtype, name):
    grad, extra, x, *parameters = random(dtype, *[(5, 24)] * 3, *[(24,)] * NORMS[name])
    mean = x.double().mean(-1, keepdim=True) * (name == "layer_norm")
    scale = ((x - mean).square().mean(-1, keepdim=True) + 1e-3).rsqrt()
    statistics = torch.cat([mean, scale][-NORMS[name] :], -1).to(torch.promote_types(dtype, torch.float32))
    expected = exact_gradients(reference(name, [24]), [x, *parameters], grad)
    expected[0] += extra
    out = (grad, *[None] * NORMS[name])
    got = getattr(ops, f"{name}_add_backward")(grad, x, parameters[0], statistics, extra, [24], out=out)
    assert_near(got, expected, dtype)


def test_sums_are_the_same_for_any_number_of_threads(standard):
    x, grad, weight, bias = random(torch.float32, (1001, 300), (1001, 300), (300,), (300,))
    results = []
    try:
        for threads in (1, 2, 7):
            dlop.set_num_threads(threads)
            results.append(standard.layer_norm.vjp(x, weight, bias, grad, normalized_shape=[300], eps=1e-3))
            results[-1] += standard.gelu_bias_backward(grad, x)
    finally:
        dlop.set_num_threads(0)
    assert_near(
        results[0][:3], exact_gradients(reference("layer_norm", [300]), [x, weight, bias], grad), x.dtype
    )
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


def test_bad_arguments_are_named(standard):
    x = torch.ones(2, 3)
    with pytest.raises(dlop.ArgumentError, match=r"layer_norm: 'x' must be .*\[4\].*; got f32\[2, 3\]"):
        standard.layer_norm(x, normalized_shape=[4])
    with pytest.raises(dlop.ArgumentError, match="'weight' must be bf16 or f32, since 'x' is bf16; got f16"):
        standard.rms_norm(x.bfloat16(), x[0].half(), [3])
    with pytest.raises(
        dlop.ArgumentError, match="'bias' must be bf16, since 'x' is and there is no 'weight'"
    ):
        standard.layer_norm(x.bfloat16(), None, x[0], [3])
    with pytest.raises(dlop.ArgumentError, match="'statistics' must be f32, since 'grad_y' is f32; got f64"):
        standard.rms_norm_backward(x, x, None, torch.ones(2, 1).double(), [3])
