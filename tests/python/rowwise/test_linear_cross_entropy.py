"""The fused loss of examples/llm, against PyTorch's linear and cross-entropy in f64."""

import pytest
import torch
import torch.nn.functional as F

import dlop

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def unfused(x, weight, label, bias=None, ignore=-100):
    logits = F.linear(x, weight, bias).reshape(-1, len(weight))
    return F.cross_entropy(logits, label.flatten(), ignore_index=ignore, reduction="none").view(label.shape)


def inputs(tokens, features, words, dtype=torch.float32, ignore=-100):
    torch.manual_seed(words)
    label = torch.randint(words, tokens)
    label.view(-1)[1::3] = ignore
    label.view(-1)[2::7] = words - 1
    x, weight, bias = torch.randn(*tokens, features), torch.randn(words, features), torch.randn(words)
    return x.to(dtype), weight.to(dtype), label, bias.to(dtype)


def results(function, given, grad=None, **attributes):
    """The loss, and the gradient of each float input."""
    given = [x.clone().requires_grad_() if x.is_floating_point() else x for x in given]
    loss = function(*given, **attributes)
    grad = torch.ones_like(loss) if grad is None else grad.to(loss.dtype)
    return [loss.detach(), *torch.autograd.grad(loss, [x for x in given if x.requires_grad], grad)]


def exact(given, grad=None, **attributes):
    return results(unfused, [x.double() if x.is_floating_point() else x for x in given], grad, **attributes)


def assert_near(found, expected, tolerance):
    for mine, theirs in zip(found, expected, strict=True):
        scale = theirs.abs().max().item() if theirs.numel() else 0
        torch.testing.assert_close(mine.double(), theirs.double(), rtol=0, atol=tolerance * max(scale, 1e-3))


def compare(op, given, **attributes):
    dtype = given[0].dtype
    loss = op(*given, **attributes)
    assert loss.dtype == torch.promote_types(dtype, torch.float32)
    grad = torch.randn_like(loss)
    grads = [each for each in op.vjp(*(*given, None)[:4], grad, **attributes) if each is not None]
    assert {each.dtype for each in grads} == {dtype}
    expected = exact(given, grad, **attributes)
    assert_near([loss], expected[:1], TOLERANCES[loss.dtype])
    assert_near(grads, expected[1:], TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_it_matches_pytorch(device, dtype):
    op = device.plugin("llm").linear_cross_entropy
    for shape in ((), 3, 1), ((2, 3), 17, 50), ((5,), 8, 2 * 4096 + 3), ((0,), 4, 9), ((4,), 0, 9):
        given = inputs(*shape, dtype)
        compare(op, given)
        compare(op, given[:3])
    compare(op, inputs((9,), 5, 4, dtype, ignore=2), ignore=2)


def test_masked_words_and_large_logits(device):
    x, weight, label, bias = inputs((6,), 4, 5000, torch.float64)
    bias[:4500] = -torch.inf
    compare(device.plugin("llm").linear_cross_entropy, (1000 * x, weight, label % 500 + 4500, bias))


def test_an_ignored_token_counts_for_nothing_and_a_nan_shows(device):
    op = device.plugin("llm").linear_cross_entropy
    x, weight, label, bias = inputs((2,), 4, 5000)
    bias[7] = torch.nan
    loss, grad_x = op(x, weight, label, bias), op.vjp(x, weight, label, bias, torch.ones(2))[0]
    assert loss[0].isnan() and grad_x[0].isnan().all()
    assert loss[1] == 0 and not grad_x[1].any()


@pytest.mark.parametrize("wrong", [7, -1, 2**40, -(2**63)])
def test_a_label_out_of_range_is_refused_or_gives_nan(device, wrong):
    op = device.plugin("llm").linear_cross_entropy
    x, weight, _, bias = inputs((3,), 4, 7)
    given = x, weight, torch.tensor([0, wrong, -100]), bias
    if device.name == "cpu":
        message = f"linear_cross_entropy: 'label' must be from 0 to 6, or -100 to be ignored; got {wrong}"
        with pytest.raises(dlop.Error, match=message):
            op(*given)
        return
    assert op(*given).isnan().tolist() == [False, True, False]
    grad_x, grad_weight, _, _ = op.vjp(*given, torch.ones(3))
    assert grad_x[1].isnan().all() and grad_weight.isnan().all()


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("where", DEVICES)
def test_under_autocast_it_is_a_product_in_bf16_and_a_loss_in_f32(plugin, where):
    given = [x.to(where) for x in inputs((4, 5), 16, 300)]
    with torch.autocast(where, torch.bfloat16):
        found, theirs = results(plugin("llm").linear_cross_entropy, given), results(unfused, given)
    assert [each.dtype for each in found] == [each.dtype for each in theirs]
    expected = exact([x.bfloat16() if x.is_floating_point() else x for x in given])
    assert_near(found[:1], expected[:1], TOLERANCES[torch.float32])
    assert_near(found, expected, TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("trained", [0, 1, 3])
def test_one_gradient_alone(plugin, where, dtype, trained):
    given = [x.to(where) for x in inputs((7,), 8, 4100, dtype)]
    expected = exact(given)[min(trained + 1, 3)]
    given[trained].requires_grad_()
    plugin("llm").linear_cross_entropy(*given).sum().backward()
    assert_near([given[trained].grad], [expected], TOLERANCES[dtype])


def peak_bytes(where, function):
    """The most memory that PyTorch's allocator, which also gives the workspace, has lent during a call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        function()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    events = [event for event in events if event.device_type().name.lower() == where]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@pytest.mark.parametrize("where", DEVICES)
def test_it_never_holds_all_the_logits(plugin, where):
    given = [x.to(where) for x in inputs((256,), 8, 50_000)]
    block, logits = 256 * 4096 * 4, 256 * 50_000 * 4
    op = plugin("llm").linear_cross_entropy
    workspace_of_cublas = 32 * 2**20 * (where == "cuda")
    assert block < peak_bytes(where, lambda: results(op, given)) < logits / 5 + workspace_of_cublas
    assert peak_bytes(where, lambda: results(unfused, given)) > 2 * logits


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_at_the_size_of_a_language_model(plugin, dtype):
    x, weight, label, _ = inputs((4, 512), 576, 49_153, dtype)
    given = x.cuda(), weight.cuda() / 8, label.cuda()
    assert_near(results(plugin("llm").linear_cross_entropy, given), exact(given), 4 * TOLERANCES[dtype])
