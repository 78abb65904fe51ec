import pickle

import numpy as np
import pytest
import torch

import dlop


def test_each_weight_is_packed_once_and_freed_with_it(bindings):
    before = bindings.counters()
    weights = [dlop.Constant(np.full(4, i, "f")) for i in range(36)]
    for i in range(3 * 36):
        bindings.pack(weights[i % 36])
    assert (bindings.counters() - before).tolist() == [36, 36]
    del weights
    assert (bindings.counters() - before).tolist() == [36, 0]


@pytest.mark.parametrize("library", [np, torch])
def test_nothing_can_change_a_constant(bindings, library):
    source = library.ones(2, dtype=library.uint8)
    constant = dlop.Constant(source)
    for handle in source, constant.copy(), bindings.reshape(constant, [2]):
        handle[0] = 5
    with pytest.raises(dlop.ArgumentError, match=r"cannot be a dlop\.Constant"):
        bindings.increment(constant)
    assert bindings.copy(constant).tolist() == [1, 1]
    assert bindings.copy(pickle.loads(pickle.dumps(constant))).tolist() == [1, 1]


def test_a_reused_address_gives_no_stale_result(plugin):
    a = torch.ones(1, 8, dtype=torch.int8)
    for value in range(5):
        y = plugin("intgemm").intgemm(a, dlop.Constant(np.full((8, 2), value, np.int8)))
        assert torch.equal(y, torch.full((1, 2), 8 * value, dtype=torch.int32))


def test_only_arrays_make_constants():
    with pytest.raises(dlop.ArgumentError, match="Constant: 'array' must be an array; got list"):
        dlop.Constant([1])
