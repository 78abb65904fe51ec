"""A constant stays one however a call reaches the op. `packed` counts how often its state has packed `w`."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dlop

WAYS = ["plain", "autograd", "autocast", "compiled", "inference"]


def caller(way, function, compiled):
    context = {"autocast": lambda: torch.autocast("cpu"), "inference": torch.inference_mode}.get(
        way, torch.enable_grad
    )
    function = compiled(function) if way == "compiled" else function

    def call():
        with context():
            return function(torch.ones(2, requires_grad=way == "autograd"))

    return call


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [torch.ones, lambda shape: np.ones(shape, "f")], ids=["torch", "numpy"])
def test_each_constant_is_packed_once(plugin, compiled, way, make):
    lib, weights = plugin("training"), [dlop.Constant(make((2, 2))) for _ in range(2)]
    call = caller(way, lambda x: [lib.packed(x, w) for w in weights], compiled)
    assert [[each.tolist() for each in call()] for _ in range(3)] == [[[1, 4]] * 2] * 3


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("direct", [False, True])
def test_a_frozen_weight_is_packed_again_only_after_a_write(plugin, ops, compiled, way, direct):
    lib = (plugin if direct else ops)("training")
    layer = dlop.torch.freeze(torch.nn.Linear(2, 2))
    assert not layer.weight.requires_grad
    call = caller(way, lambda x: lib.packed(x, layer.weight.T), compiled)
    for count in 1, 2:
        layer.load_state_dict({"weight": torch.full((2, 2), count), "bias": torch.zeros(2)})
        first, second = call().tolist(), call().tolist()
        assert (first, first[1]) == (second, 4 * count)


def test_memory_that_is_used_again_is_no_constant(ops):
    packed, x = ops("training").packed, torch.ones(2)
    memory = np.ones((2, 2), "f")
    weight = dlop.torch.freeze(torch.from_numpy(memory))
    assert packed(x, weight)[1] == 4
    gone, weight = weakref.ref(weight), None
    gc.collect()
    memory += 1
    assert (gone(), packed(x, torch.from_numpy(memory))[1]) == (None, 8)


def test_no_route_writes_a_constant(plugin):
    total = dlop.Constant(torch.zeros(2))
    with (
        torch.autocast("cpu"),
        pytest.raises(dlop.ArgumentError, match="'total' is written, so it must not be read-only"),
    ):
        plugin("training").accumulate(total, torch.ones(2))
    assert_close(total.copy(), torch.zeros(2))


def test_freeze_refuses_what_it_cannot_mark():
    for subject, message in (
        (3, "a tensor or a module; got int"),
        (torch.ones(1, requires_grad=True) * 2, "a leaf"),
    ):
        with pytest.raises(dlop.ArgumentError, match=f"freeze: 'subject' must be {message}"):
            dlop.torch.freeze(subject)
