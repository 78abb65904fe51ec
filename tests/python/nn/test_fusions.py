"""Each fusion, by its values and by the calls made. test_pipeline.cpp counts the GEMMs themselves."""

import pytest
import torch
from nn_reference import calls, check, leaf, randomised
from torch.testing import assert_close

import dlop
from dlop import nn
from dlop.nn._steps.step import Step

SHIFT, SHIFT_BACKWARD, TWICE, TWICE_BACKWARD, SHIFT_TWICE, BOTH_BACKWARD, TILE = range(1, 8)
ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "gelu_tanh": lambda: nn.GELU("tanh"), "silu": nn.SiLU}


def bare():
    return nn.Linear(16, 16, bias=False)


# The modules, and the calls of each direction.
CASES = {
    **{
        f"linear_{name}": (
            lambda a=a: [nn.Linear(16, 16), a()],
            [f"linear_{name}"],
            [f"{name}_linear_backward"],
        )
        for name, a in ACTIVATIONS.items()
    },
    **{
        f"bias_{name}": (
            lambda a=a: [bare(), nn.Bias(16), a()],
            [f"linear_{name}"],
            [f"{name}_bias_backward", "linear_backward"],
        )
        for name, a in ACTIVATIONS.items()
    },
    "bias": (lambda: [bare(), nn.Bias(16)], ["linear"], ["bias_backward", "linear_backward"]),
    "two_biases": (
        lambda: [nn.Linear(16, 16), nn.Bias(16)],
        ["linear", "bias"],
        ["bias_backward", "linear_backward"],
    ),
    "scale_add": (
        lambda: [nn.Linear(16, 16), nn.ConstantScale(0.5), nn.Add()],
        ["linear_add"],
        ["scale_backward", "linear_backward"],
    ),
    "both_beta": (
        lambda: [nn.MakeExtraOutput(), nn.Linear(16, 16), nn.AddInPlace()],
        ["linear_add_in_place"],
        ["linear_add_backward"],
    ),
    "branch_then_activation": (
        lambda: [nn.MakeExtraOutput(), nn.Linear(16, 16), nn.GELU()],
        ["linear_gelu"],
        ["gelu_linear_backward"],
    ),
    "branch_inside": (
        lambda: [nn.Linear(16, 16), nn.MakeExtraOutput(), nn.SiLU()],
        ["linear_silu"],
        ["elementwise", "linear_backward"],
    ),
    "add_layer_norm": (
        lambda: [nn.Add(), nn.MakeExtraOutput(), nn.LayerNorm(16)],
        ["add_layer_norm"],
        ["layer_norm_add_backward"],
    ),
    "add_rms_norm": (lambda: [nn.Add(), nn.RMSNorm(16)], ["add_rms_norm"], ["rms_norm_backward"]),
    "add_in_place_norm": (
        lambda: [nn.AddInPlace(), nn.LayerNorm(16)],
        ["add_in_place_layer_norm"],
        ["layer_norm_add_backward"],
    ),
    "elementwise": (
        lambda: [nn.GELU(), nn.ConstantScale(3), nn.Add(), nn.ReLU()],
        ["elementwise"],
        ["elementwise"],
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_a_fusion_runs_and_gives_pytorchs_values(case, dtype, place):
    modules, forward, backward = CASES[case]
    model = randomised(nn.Sequential(*modules())).to(place, dtype)
    inputs = [leaf(3, 5, 16, device=place, dtype=dtype) for _ in range(1 + model._branches()[0])]
    tolerance = 1e-4 if dtype == torch.float32 else 0.13
    check(model, *inputs, atol=tolerance, rtol=tolerance)
    assert (calls(model, "forward"), calls(model, "backward")) == (forward, backward)
    with torch.no_grad():
        check(model, *inputs, atol=tolerance, rtol=tolerance)
    assert calls(model, "backward") == []

    model.fuse = False
    check(model, *inputs, atol=tolerance, rtol=tolerance)
    assert "=" not in model.plan()


def test_the_plan_is_there_before_any_call():
    model = nn.Sequential(nn.MakeExtraOutput(), nn.Linear(8, 8), nn.AddInPlace(), torch.nn.Tanh())
    assert model.plan() == (
        "MakeExtraOutput, Linear, AddInPlace\n"
        "  forward\n"
        "    dlop.linear_add_in_place = dlop.linear + dlop.add_in_place\n"
        "  backward\n"
        "    dlop.linear_add_backward = dlop.linear_backward + dlop.make_extra_output_backward\n"
        "Tanh\n"
        "  called by itself, since it is not a module of dlop.nn"
    )


def log_of(fusing, model, x):
    fusing.calls(x.detach())
    y = model(x)
    if y.requires_grad:
        y.sum().backward()
    return y, fusing.calls(x.detach()).tolist()


@pytest.mark.parametrize(
    ("by", "shape", "dtype", "forward", "why"),
    [
        (1.0, (4,), torch.float32, [SHIFT_TWICE], "fusing.shift_twice = fusing.shift + fusing.twice\n"),
        (-1.0, (4,), torch.float32, [SHIFT, TWICE], "its predicate declined"),
        (1.0, (4,), torch.float64, [SHIFT, TWICE], "'x' must be f32; got f64"),
        (1.0, (101,), torch.float32, [SHIFT, TWICE], "(unfused for the latest shapes)"),
    ],
)
def test_a_plugin_fuses_its_own_ops_in_each_direction_apart(fusing, by, shape, dtype, forward, why):
    model = nn.Sequential(nn.Op(fusing.shift, by=by), nn.Op(fusing.twice))
    x = leaf(*shape, dtype=dtype)
    y, log = log_of(fusing, model, x)
    assert log == [*forward, BOTH_BACKWARD]
    assert why in model.plan()
    assert_close((y, x.grad), ((x + by) * 2, torch.full_like(x, 2)))


def test_fusion_can_be_switched_off(fusing):
    model = nn.Sequential(nn.Op(fusing.shift, by=1), nn.Op(fusing.twice), fuse=False)
    assert log_of(fusing, model, leaf(4))[1] == [SHIFT, TWICE, TWICE_BACKWARD, SHIFT_BACKWARD]


def test_a_fusion_that_would_drop_an_attribute_is_not_used(fusing):
    model = nn.Sequential(nn.Op(fusing.twice), nn.ConstantScale(3))
    assert_close(model(torch.ones(2)), torch.full((2,), 6.0))
    assert "fusing.careless is not used at stage 0: it does not take 'scale' of dlop.scale" in model.plan()


def test_a_fused_backward_draws_what_its_chain_would(fusing):
    """A Sequential would part two random ops, but a pipeline in C need not."""
    step = Step((nn.Op(fusing.jitter)._stage(), nn.Dropout(0.5)._stage()), fuse=True)
    x = torch.ones(200, requires_grad=True)
    (y,) = step([x])
    assert "fusing.dropout_jitter_backward =" in step.plan([None], x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2.0 * (y != 0))


def test_a_plugin_fuses_across_libraries(plugin):
    sigmoid = nn.Op(plugin("fusion").sigmoid)
    sigmoid.reference = lambda x: [x.sigmoid()]
    model = nn.Sequential(nn.Linear(6, 7), sigmoid)
    for mode in torch.enable_grad, torch.no_grad:
        with mode():
            check(model, leaf(3, 6))
        assert calls(model, "forward") == ["fusion.linear_sigmoid"]


def test_elementwise_ops_run_a_tile_at_a_time(fusing):
    model = nn.Sequential(nn.Op(fusing.negate), nn.ReLU(), nn.Op(fusing.negate))
    x = torch.randn(2048 + 32)
    y, log = log_of(fusing, model, x)
    assert log[::2] == [TILE] * 6
    assert log[1::2] == [1024, 1024, 1024, 1024, 32, 32]
    assert torch.equal(y, x.clamp(max=0))


@dlop.elementwise
def leaky(x: float, slope: float = 0.1) -> float:
    return x if x > 0 else slope * x


@pytest.mark.parametrize("other_shape", [(5, 700), (700,), (2, 5, 700)])
def test_users_elementwise_ops_join_a_run(fusing, other_shape, place):
    own, rotate = nn.Op(leaky, slope=0.25), nn.Op(fusing.rotate, angle=1.0)
    own.reference = lambda x: [torch.nn.functional.leaky_relu(x, 0.25)]
    cos, sin = torch.tensor(1.0).cos().item(), torch.tensor(1.0).sin().item()
    rotate.reference = lambda x, other: [x * cos - other * sin, x * sin + other * cos]
    model = nn.Sequential(nn.SiLU(), own, rotate, nn.GELU())
    check(model, leaf(5, 700, device=place), leaf(*other_shape, device=place), atol=1e-4, rtol=1e-4)
    assert calls(model, "forward") == calls(model, "backward") == ["elementwise"]
    # Only an input that makes the chain's own tensor grow parts the run.
    assert ("unfused" in model.plan()) == (len(other_shape) == 3)


def test_a_run_longer_than_one_op_can_hold_is_cut():
    model = nn.Sequential(*(nn.ConstantScale(1 + i / 1000) for i in range(150)))
    check(model, leaf(40), atol=0, rtol=1e-4)
    assert calls(model, "forward") == ["elementwise"] * 3
