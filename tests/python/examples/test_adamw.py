"""The op of examples/adamw on each device, against the paper's formula in f64."""

import pytest
import torch
from torch.testing import assert_close

import dlop

SETTINGS = {"step": 3, "lr": 0.1, "beta1": 0.8, "beta2": 0.95, "eps": 1e-3, "weight_decay": 0.2}


@pytest.fixture(scope="module")
def adamw(device):
    return device.plugin("adamw").adamw


def formula(param, grad, mean, square, step, lr, beta1, beta2, eps, weight_decay):
    mean, square = beta1 * mean + (1 - beta1) * grad, beta2 * square + (1 - beta2) * grad**2
    update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
    return param - lr * (update + weight_decay * param), grad, mean, square


def entry(shape, dtype=torch.float32):
    return [torch.randn(shape).to(dtype), torch.randn(shape).to(dtype), torch.randn(shape), torch.rand(shape)]


def check(adamw, entries):
    expected = [formula(*(tensor.double() for tensor in each), **SETTINGS) for each in entries]
    adamw(*zip(*entries, strict=True), **SETTINGS)
    for got, right in zip(entries, expected, strict=True):
        assert_close(got, [wide.to(tensor.dtype) for tensor, wide in zip(got, right, strict=True)])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        [],
        [(), (0,), (3, 5), (2, 0, 2), (129,), (2, 3, 4, 5)],
        [(i,) for i in range(170)],
        [(7,), (70_001,), (9,)],
    ],
    ids=["none", "any rank", "several launches", "threads within a tensor"],
)
def test_a_step(adamw, shapes, dtype):
    entries = [entry(shape, dtype) for shape in shapes]
    if entries:
        check(adamw, entries)
    else:
        assert adamw([], [], [], [], **SETTINGS) is None


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def with_gaps(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def unaligned(tensor):
    return torch.cat([torch.zeros(1), tensor.ravel()])[1:].view(tensor.shape)


@pytest.mark.parametrize("lay_out", [channels_last, with_gaps, unaligned])
def test_tensors_may_lie_in_any_way(adamw, lay_out):
    entries = [entry((2, 3, 4, 5)) for _ in range(6)]
    entries[4] = [lay_out(tensor) for tensor in entries[4]]
    for i in range(4):
        entries[i][i] = lay_out(entries[i][i])
    check(adamw, entries)


def test_tensors_that_lie_alike_are_not_copied(simulated):
    from devices.mirror import MirroredLibrary

    adamw, before = (
        MirroredLibrary(simulated, simulated.plugin("adamw")).adamw,
        simulated.counted("workspace"),
    )
    check(adamw, [[channels_last(tensor) for tensor in entry((2, 3, 4, 5))]])
    assert simulated.counted("workspace") == before


@pytest.mark.parametrize(
    "setting", [{"step": 0}, {"lr": -1}, {"beta1": 1}, {"beta2": -0.1}, {"eps": -1}], ids=str
)
def test_a_bad_setting_is_refused(plugin, setting):
    with pytest.raises(dlop.Error, match=f"adamw: .*{next(iter(setting))}"):
        plugin("adamw").adamw(*([tensor] for tensor in entry((2,))), **SETTINGS | setting)
