"""Both sides of the limits on a function's size."""

import math

import numpy as np
import pytest
from elementwise_tools import define

import dlop


def recurrence(rounds):
    def long(x, decay=0.5):
        y = x
        for _ in range(rounds):
            y = y * decay + math.sin(x * y)
        return y

    return long


# The first is too long to be worth compiling. The second has exactly 1,000 operations.
@pytest.mark.parametrize("rounds", [24, pytest.param(250, marks=pytest.mark.full)])
def test_a_long_function(rounds):
    long = dlop.elementwise(recurrence(rounds))
    x = np.linspace(0.1, 1.2, 40)
    np.testing.assert_allclose(long(x), [long.__wrapped__(each) for each in x], atol=1e-12)
    np.testing.assert_allclose(long.vjp(x, np.ones(40)), (long(x + 1e-6) - long(x - 1e-6)) / 2e-6, atol=1e-6)


def test_the_limit_on_operations(tmp_path):
    text = "@dlop.elementwise\ndef f(x):\n    for i in range({}):\n        x += i\n    return x\n"
    assert define(tmp_path, text.format(1000)).f.source.count(" + ") == 1000
    with pytest.raises(dlop.Error, match=r"py:4: in f: it has 1,001 operations .* the limit is 1,000"):
        define(tmp_path, text.format(1001))


def test_calls_that_are_not_inlined_count_in_full():
    def vjp(x, grad):
        return grad

    def ten_times(function):
        @dlop.elementwise(vjp=vjp)
        def repeated(x):
            for _ in range(10):
                x = function(x)
            return x

        return repeated

    hundred = ten_times(ten_times(math.sin))
    with pytest.raises(dlop.Error, match="it has 1,110 operations"):
        ten_times(hundred)


@pytest.mark.parametrize(
    "text",
    [
        "def f(x):\n for i in range(10**12): pass\n return x",
        "def g(x, n): return g(x, n - 1) + g(x, n - 1) if n else x\ndef f(x): return g(x, 40)",
        pytest.param(
            "def f(x):\n"
            + "".join(f" v{i} = x\n" for i in range(3000))
            + " for i in range(10**6):\n  if x < i: pass\n return x",
            marks=pytest.mark.full,
        ),
    ],
    ids=["loop", "calls", "branches"],
)
def test_unrolling_that_would_blow_up_is_refused(tmp_path, text):
    with pytest.raises(dlop.Error, match="unrolling its loops and calls takes more than 100,000 steps"):
        define(tmp_path, f"{text}\ndlop.elementwise(f)\n")


def test_the_limit_on_steps(tmp_path):
    # The loop, its bound, the return and its value are steps too.
    text = "@dlop.elementwise\ndef f(x):\n    for i in range({}):\n        pass\n    return x\n"
    assert "return x_0;" in define(tmp_path, text.format(100_000 - 4)).f.source
    with pytest.raises(dlop.Error, match="takes more than 100,000 steps"):
        define(tmp_path, text.format(100_001 - 4))


def test_the_limit_on_nesting(tmp_path):
    # The return and x are levels too.
    text = "@dlop.elementwise\ndef f(x):\n    return {}x\n"
    assert define(tmp_path, text.format("-" * (200 - 2))).f.source.count("-") >= 198
    with pytest.raises(dlop.Error, match="nest more than 200 deep"):
        define(tmp_path, text.format("-" * (201 - 2)))


def weighted_sum(folder, inputs, attributes):
    parameters = [f"x{i}" for i in range(inputs)] + [f"a{i}={i}.0" for i in range(attributes)]
    total = " + ".join(f"x{i % inputs} * a{i}" for i in range(attributes))
    return define(folder, f"@dlop.elementwise\ndef f({', '.join(parameters)}):\n    return {total}\n").f


def test_the_limits_on_parameters(tmp_path):
    assert "x62" in weighted_sum(tmp_path, 63, 64).source
    with pytest.raises(dlop.Error, match="at most 64 inputs and outputs together"):
        weighted_sum(tmp_path, 64, 64)
    with pytest.raises(dlop.Error, match="at most 64 attributes"):
        weighted_sum(tmp_path, 63, 65)


@pytest.mark.full
def test_a_function_with_the_most_parameters_runs(tmp_path):
    widest, ones = weighted_sum(tmp_path, 63, 64), [np.ones(2)] * 63
    np.testing.assert_array_equal(widest(*ones), [sum(range(64))] * 2)
    assert [gradient[0] for gradient in widest.vjp(*ones, np.ones(2))] == [63, *range(1, 63)]
