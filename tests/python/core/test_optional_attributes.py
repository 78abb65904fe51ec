import inspect

import numpy as np
import pytest

import dlop

X = np.array([-2, 3, 9], "f")


def test_none_reaches_the_kernel_and_its_backward(plugin):
    clamp = plugin("real").clamp
    assert str(inspect.signature(clamp)) == "(x, lo=None, hi=6.0, *, out=None)"
    for named in {}, {"lo": 0}, {"lo": None, "hi": None}, {"lo": -1.5, "hi": None}, {"hi": 1}:
        expected = np.clip(X, named.get("lo"), named.get("hi", 6))
        assert clamp(X, **named).tolist() == expected.tolist()
        assert clamp.vjp(X, np.ones(3, "f"), **named).tolist() == (expected == X).tolist()


def test_every_type_may_be_optional(plugin):
    given = plugin("real").given
    assert given(X[0]).tolist() == [-1] * 5
    assert given(X[0], 0, False, "b", "f16", []).tolist() == [0, 0, 1, 2, 0]
    assert given(X[0], None, True, None, None, [4, 5]).tolist() == [-1, 1, -1, -1, 2]


def test_a_value_is_still_checked(plugin):
    real = plugin("real")
    for call, message in (
        (lambda: real.clamp(X, hi=-1), "clamp: hi >= 0 must hold; got 'hi' = -1"),
        (lambda: real.given(X[0], mode="c"), "given: attribute 'mode' must be"),
        (lambda: real.decay(X, 1, None), "decay: 'lr' must be a float; got NoneType"),
        (
            lambda: [real.decay(X, step, 1) for step in (2, 1, 0)],
            "decay: step >= 1 must hold; got 'step' = 0",
        ),
    ):
        with pytest.raises(dlop.ArgumentError, match=message):
            call()


def test_a_kernel_may_pass_none_on(plugin):
    plugin("real")
    bounded = plugin("tangents").bounded
    assert (bounded(X).tolist(), bounded(X, lo=0).tolist()) == ([-2, 3, 9], [0, 3, 9])
