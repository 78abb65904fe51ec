from concurrent.futures import ThreadPoolExecutor

import numpy as np
import philox_reference as reference
import pytest
import scipy.stats
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.testing import assert_close

import dlop
from dlop.random import Key

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


@pytest.fixture(scope="module")
def lib(device):
    return device.plugin("dropout")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_dropout_keeps_the_elements_whose_uniform_reaches_p(lib, dtype, p):
    x = torch.linspace(-4, 4, 3 * 1111).to(dtype).reshape(3, -1)
    kept = torch.from_numpy(reference.uniform(reference.bits(5, 8, 3, x.numel()))).reshape(x.shape) >= p
    expected = torch.where(kept, x / (1 - p), 0)
    assert_close(lib.dropout(x, p=p, key=Key(5, 8, 3)), expected)
    lib.dropout(x, p=p, key=Key(5, 8, 3), out=x)
    assert_close(x, expected)


@pytest.mark.parametrize("p", [-0.1, 1.5, float("nan")])
def test_p_must_be_a_probability(lib, p):
    with pytest.raises(dlop.Error, match=r"dropout: .*\bp\b"):
        lib.dropout(np.ones(3), p=p)


def test_each_backward_replays_its_own_forward(lib):
    x, keys = torch.ones(5000), [dlop.random.next_key() for _ in range(2)]
    ys = [lib.dropout(x, p=0.5, key=key) for key in keys]
    assert not torch.equal(*ys)
    for y, key in zip(ys, keys, strict=True):
        assert torch.equal(lib.dropout.vjp(x, 3 * x, p=0.5, key=key), 3 * y)


def test_the_bits_are_the_same_for_any_number_of_threads(lib):
    like = np.empty(2**20 + 1, np.float32)
    runs = []
    try:
        for threads in (1, 2, 7):
            dlop.set_num_threads(threads)
            dlop.seed(11)
            runs.append([lib.uniform(like), lib.uniform(like), lib.normal(like)])
    finally:
        dlop.set_num_threads(0)
    first, second, _ = runs[0]
    assert_array_equal(first, reference.uniform(reference.bits(11, 0, 0, like.size)))
    assert (first == second).mean() < 1e-4
    assert np.array_equal(runs[0], runs[1])
    assert np.array_equal(runs[0], runs[2])


def test_concurrent_calls_share_no_counter(lib):
    like = np.empty(20000, np.float32)
    dlop.seed(3)
    with ThreadPoolExecutor(4) as pool:
        drawn = {y.tobytes() for y in pool.map(lambda _: lib.uniform(like), range(64))}
    assert drawn == {reference.uniform(reference.bits(3, 4 * i, 0, like.size)).tobytes() for i in range(64)}


def test_a_call_after_normal_starts_past_both_of_its_draws(lib):
    like = np.empty(999, np.float32)
    dlop.seed(4)
    words = [reference.bits(4, 0, 0, like.size, draw) for draw in range(3)]
    assert_allclose(lib.normal(like), reference.normal(*words[:2]), rtol=0, atol=5e-6)
    assert_array_equal(lib.uniform(like), reference.uniform(words[2]))


def test_saved_state_repeats_the_numbers(lib):
    state = dlop.random.get_state()
    before = lib.normal(np.empty(10))
    dlop.random.set_state(state)
    assert_array_equal(lib.normal(np.empty(10)), before)


@pytest.mark.parametrize(("op", "distribution"), [("uniform", "uniform"), ("normal", "norm")])
def test_the_distributions(lib, op, distribution):
    sample = getattr(lib, op)(np.empty(200_000), key=Key(1))
    assert scipy.stats.kstest(sample, distribution).pvalue > 0.01
    assert abs(np.corrcoef(sample[1:], sample[:-1])[0, 1]) < 0.01


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_uniform_is_never_one(lib, dtype):
    y = lib.uniform(torch.empty(100_000, dtype=dtype), key=Key(2))
    assert y.dtype == dtype
    assert 0 <= y.min() < 0.01 < 0.99 < y.max() < 1
