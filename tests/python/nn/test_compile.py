"""torch.compile keeps each fused step, and an export has PyTorch's ops."""

import pytest
import torch
from nn_reference import check, leaf, mlp, randomised, reference
from torch.testing import assert_close

from dlop import nn


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def branching():
    return randomised(
        nn.Sequential(
            nn.MakeExtraOutput(),
            mlp(nn),
            nn.AddInPlace(),
            nn.ReLU(),
            nn.Reshape([-1]),
            torch.nn.Tanh(),
            nn.ConstantScale(1.5),
            nn.MakeExtraOutput(),
        )
    )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_one_graph_serves_every_batch(backend, place):
    model = branching().to(place)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in 4, 7:
            inputs = leaf(rows, 6, device=place), leaf(rows, 3, device=place)
            check(model, *inputs, function=compiled, atol=1e-5, rtol=1e-4)
    with torch.no_grad():
        check(model, *inputs, function=compiled)


def test_the_step_stays_fused(fusing):
    model, x = nn.Sequential(nn.Op(fusing.shift, by=1.0), nn.Op(fusing.twice)), leaf(4)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    fusing.calls(x.detach())
    compiled(x).sum().backward()
    assert fusing.calls(x.detach()).tolist() == [5, 6]  # shift_twice and both_backward


def test_modes_and_edits_reach_the_compiled_model():
    model, x = nn.Sequential(nn.Linear(6, 600), nn.ConstantScale(2), nn.Dropout()), leaf(4, 6)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    y = compiled(x)
    assert 0.4 < (y == 0).float().mean() < 0.6
    assert_close(torch.autograd.grad(y.sum(), model[0].bias)[0], 4.0 * (y != 0).sum(0))
    model.eval()
    for model[1].scale in 3.0, 4.0, 5.0:
        check(model, x, function=compiled, atol=1e-4, rtol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled(x).dtype == torch.bfloat16


def test_what_the_standard_ops_refuse_compiles_unfused():
    model = nn.Sequential(nn.Linear(6, 6), nn.Add(), nn.ConstantScale(2), nn.ReLU(inplace=True))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    check(model, leaf(4, 6), leaf(4, 6, dtype=torch.float64), function=compiled, atol=1e-5, rtol=1e-5)
    model.to("meta")
    assert compiled(*(torch.empty(4, 6, device="meta") for _ in range(2))).shape == (4, 6)


def test_a_lone_module_compiles():
    model = randomised(nn.LayerNorm(6))
    check(model, leaf(4, 6), function=torch.compile(model, backend="aot_eager", fullgraph=True))


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_has_only_pytorchs_ops(strict):
    model = nn.Sequential(mlp(nn), nn.Add())
    batch = torch.export.Dim("batch")
    program = torch.export.export(
        model, (torch.randn(4, 6), torch.randn(3)), dynamic_shapes=({0: batch}, (None,)), strict=strict
    )
    assert "torch.ops.aten.layer_norm" in str(program.graph)
    assert "dlop" not in str(program.graph)
    inputs = torch.randn(9, 6), torch.randn(3)
    assert_close(program.module()(*inputs), reference(model, *inputs)[0])
