"""Random chains, shapes, layouts and sets of wanted gradients, against PyTorch in f64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nn_reference import check, check_second_derivatives, randomised

from dlop import nn

KINDS = ["linear", "bare", "bias", "norm", "rms", "relu", "gelu", "silu", "glu", "scale", "reshape"]
KINDS += ["extra", "add", "add_in_place", "tanh"]


@st.composite
def pipelines(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    shape = draw(st.lists(st.sampled_from([0, 1, 1, 2, 3, 3, 5]), max_size=2))
    shape.append(draw(st.sampled_from([2, 6, 20])))

    def tensor(sizes):
        made = torch.randn(sizes[::-1], dtype=torch.float64).permute(*reversed(range(len(sizes))))
        return (made if draw(st.booleans()) else made.contiguous()).requires_grad_(draw(st.booleans()))

    modules, inputs = [], [tensor(shape)]
    for kind in draw(st.lists(st.sampled_from([*KINDS, "linear", "extra", "add"]), min_size=1, max_size=9)):
        width = shape[-1]
        if kind in ("linear", "bare"):
            shape = [*shape[:-1], draw(st.sampled_from([2, 6, 20]))]
            module = nn.Linear(width, shape[-1], bias=kind == "linear")
        elif kind == "glu" and width % 2 == 0:
            module, shape = draw(st.sampled_from([nn.GEGLU, nn.SwiGLU]))(), [*shape[:-1], width // 2]
        elif kind == "reshape":
            shape = [torch.Size(shape[:-1]).numel(), width]
            module = nn.Reshape(shape)
        elif kind == "add":
            other = draw(st.sampled_from([shape, shape, shape[-1:], [*shape[:-1], 1], [2, *shape][-4:]]))
            module, shape = nn.Add(), list(torch.broadcast_shapes(shape, other))
            inputs.append(tensor(other))
        elif kind == "add_in_place":
            module = nn.AddInPlace()
            inputs.append(tensor(shape))
        else:
            module = {
                "bias": lambda width=width: nn.Bias(width),
                "norm": lambda width=width: nn.LayerNorm(
                    width, eps=0.1, elementwise_affine=draw(st.booleans())
                ),
                "rms": lambda width=width: nn.RMSNorm(width, eps=0.1),
                "relu": nn.ReLU,
                "silu": nn.SiLU,
                "scale": lambda: nn.ConstantScale(-1.5),
                "extra": nn.MakeExtraOutput,
                "tanh": torch.nn.Tanh,
            }.get(kind, nn.GELU)()
        modules.append(module)
    model = randomised(nn.Sequential(*modules, fuse=draw(st.sampled_from([True, True, False])))).double()
    for parameter in model.parameters():
        parameter.requires_grad_(draw(st.sampled_from([True, True, False])))
    return model, inputs


@pytest.mark.parametrize("examples", [250, pytest.param(5000, marks=pytest.mark.full)])
def test_any_pipeline_computes_what_pytorch_does(examples):
    @settings(max_examples=examples)
    @given(pipelines())
    def run(drawn):
        model, inputs = drawn
        check(model, *inputs, check_stride=False)
        check_second_derivatives(model, *inputs)
        with torch.no_grad():
            check(model, *inputs)

    run()
