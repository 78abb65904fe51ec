"""`dlop.nn.fp8()` against the same recipe, written with PyTorch's FP8 dtypes."""

import contextlib
import threading
from functools import partial

import pytest
import torch
from nn_reference import calls, leaf, outcome, randomised, step
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch.utils.flop_counter import FlopCounterMode

from dlop import nn


def rounded(tensor, dtype):
    scale = tensor.float().abs().max() / torch.finfo(dtype).max
    return (tensor.float() * (1 / scale)).to(dtype).float() * scale


class Emulated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.rounded = rows, columns = rounded(x, torch.float8_e4m3fn), rounded(weight, torch.float8_e4m3fn)
        with torch.autocast(x.device.type, enabled=False):
            return (rows @ columns.T + bias.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, grad_y):
        (rows, columns), grad = ctx.rounded, rounded(grad_y, torch.float8_e5m2)
        return (
            grad @ columns,
            grad.flatten(0, -2).T @ rows.flatten(0, -2),
            grad_y.flatten(0, -2).float().sum(0),
        )


def emulated(model, dtype=torch.float32):
    def run(x, *extra_inputs):
        extras, outputs = list(extra_inputs), []
        for module in model:
            if isinstance(module, nn.Linear):
                x = Emulated.apply(*(each.to(dtype) for each in (x, module.weight, module.bias)))
            else:
                x = step(module, x, extras, outputs)
        return x, *outputs

    return run


def in_fp8(function):
    """Only the forward is within the context."""

    def run(*inputs):
        with nn.fp8():
            return function(*inputs)

    return run


def block(place="cpu", last=nn.Add, fuse=True):
    layers = nn.MakeExtraOutput(), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), nn.ConstantScale(0.5)
    model = randomised(nn.Sequential(*layers, last(), fuse=fuse)).to(place)
    return model, [leaf(2, 8, 16, device=place) for _ in range(2)]


def assert_emulated(function, model, inputs):
    # A GPU sums FP8 products in fewer bits, which may move a later rounding by a step.
    tolerance = 0.3 if inputs[0].is_cuda else 1e-4
    expected = outcome(emulated(model), model, inputs)
    assert_close(outcome(function, model, inputs), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(("last", "fused"), [(nn.Add, "add"), (nn.AddInPlace, "add_in_place")])
def test_both_directions_follow_the_recipe(last, fused, fuse, place):
    model, inputs = block(place, last, fuse)
    assert_emulated(in_fp8(model), model, inputs)
    if fuse:
        assert calls(model, "forward") == ["linear_fp8", "gelu", f"linear_fp8_{fused}"]
        assert calls(model, "backward")[-1] == "gelu_linear_fp8_backward"
    with torch.no_grad():
        assert_emulated(in_fp8(model), model, inputs)


def test_a_frozen_layer_keeps_no_copy_of_its_input(place):
    model, inputs = block(place)
    assert_emulated(in_fp8(model.requires_grad_(False)), model, inputs)
    y = in_fp8(nn.Sequential(model[1]))(leaf(48, 16, device=place))
    assert [each.shape for each in y.grad_fn.saved_tensors if each.dim()] == [(16, 32)]


def test_autocast_rounds_to_its_own_dtype_first(place):
    model, inputs = randomised(nn.Sequential(nn.Linear(16, 32))).to(place), [leaf(16, 16, device=place)]
    with torch.autocast(place, torch.bfloat16):
        y, expected = in_fp8(model)(*inputs), emulated(model, torch.bfloat16)(*inputs)[0]
    grad, leaves = torch.randn_like(y), [*inputs, *model.parameters()]
    results = [(each, torch.autograd.grad(each, leaves, grad)) for each in (y, expected)]
    assert_close(*results, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("inside", [False, True])
def test_a_compiled_model_follows_the_context(inside):
    torch.compiler.reset()
    model, inputs = block()
    compiled = torch.compile(in_fp8(model) if inside else model, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_emulated(compiled if inside else in_fp8(compiled), model, inputs)
        if not inside:
            assert_close(compiled(*inputs), model(*inputs))


def gradients(function, model, inputs, around_backward=contextlib.nullcontext):
    leaves = [*inputs, *model.parameters()]
    loss = sum(each.square().sum() for each in function(*inputs))
    with around_backward():
        loss.backward()
    grads = [each.grad for each in leaves]
    for each in leaves:
        each.grad = None
    return grads


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "around", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)], ids=["", "mode"]
)
def test_checkpointing_replays_a_context_that_is_within_it(reentrant, around):
    model, inputs = block()
    checkpointed = partial(checkpoint, in_fp8(model), use_reentrant=reentrant)
    expected = gradients(emulated(model), model, inputs)
    assert_close(gradients(checkpointed, model, inputs, around), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "wrap", [lambda model: model, partial(torch.compile, backend="aot_eager")], ids=["eager", "compiled"]
)
def test_a_context_around_a_checkpoint_is_an_error(wrap):
    torch.compiler.reset()
    model, inputs = block()
    with pytest.raises(RuntimeError, match="must be inside a checkpointed function"):
        gradients(in_fp8(partial(checkpoint, wrap(model), use_reentrant=True)), model, inputs)
    with pytest.raises(CheckpointError):
        gradients(in_fp8(partial(checkpoint, wrap(model), use_reentrant=False)), model, inputs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_context_around_the_backward_does_not_reach_a_checkpoint(reentrant):
    model, inputs = block()
    checkpointed = partial(checkpoint, model, use_reentrant=reentrant)
    assert_close(gradients(checkpointed, model, inputs, nn.fp8), gradients(model, model, inputs))


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: FlopCounterMode(display=False)]
)
def test_it_applies_under_modes(mode):
    model, inputs = block()
    with nn.fp8(), mode():
        outputs = model(*inputs)
    assert_close(outputs, emulated(model)(*inputs), atol=1e-4, rtol=1e-4)


def test_a_dtype_that_it_lacks_is_multiplied_as_it_is():
    model, x = nn.Sequential(nn.Linear(4, 4)).double(), leaf(3, 4, dtype=torch.float64)
    assert_close(in_fp8(model)(x), x @ model[0].weight.T + model[0].bias)
    assert "not fused, since it was refused: linear_fp8" in model.plan()


def test_the_new_precision_is_planned_once():
    model, inputs = block()
    seen = []
    for enabled in False, True, False, True:
        with nn.fp8(enabled):
            model(*inputs)
        pipeline = model._planned.steps[0]._fused.latest[0]
        seen.append((pipeline, pipeline.plan(None)[2]))
    assert seen[2:] == seen[:2]
    assert seen[0][0] is not seen[1][0]
    assert [serial for _, serial in seen] == [0] * 4


def test_the_context_nests_and_stays_on_its_thread():
    model, x, results = nn.Linear(16, 16), torch.randn(4, 16), []
    plain = model(x)
    with nn.fp8():
        with nn.fp8(False):
            results.append(model(x))
        thread = threading.Thread(target=lambda: results.append(model(x)))
        thread.start()
        thread.join()
        assert not torch.allclose(model(x), plain, atol=1e-3)
    assert_close(results, [plain, plain])
