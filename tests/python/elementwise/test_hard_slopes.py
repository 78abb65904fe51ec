"""Slopes at ties, far out, and beside an output that is not used; and a function whose file has changed."""

import importlib
import math

import numpy as np
import pytest
import torch
from elementwise_tools import one_plugin

import dlop


@dlop.elementwise
def logistic_loss(z, y):
    return max(z, 0) - z * y + math.log1p(math.exp(-abs(z)))


@dlop.elementwise
def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@dlop.elementwise
def pair(x):
    return 2 * x, math.sqrt(x)


@pytest.fixture(scope="module")
def lib():
    return one_plugin("hard_slopes", [logistic_loss, sigmoid, pair])


def test_a_tie_shares_its_gradient(lib):
    assert lib.logistic_loss.vjp(np.zeros(1), np.zeros(1), np.ones(1))[0].tolist() == [0.5]


def test_a_saturated_function_is_flat(lib):
    x = np.float32([-1e4, -100, -88, 100])
    np.testing.assert_allclose(lib.sigmoid.vjp(x, np.ones_like(x)), 0, atol=1e-37)
    np.testing.assert_allclose(lib.sigmoid.jvp(x, np.ones_like(x)), 0, atol=1e-37)


def test_an_unused_output_gives_no_gradient(lib):
    x = torch.tensor([0.0, -1.0, 4.0], requires_grad=True)
    lib.pair(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("edit", [("2", "3"), ("*", "+"), ("    y = 5", "y = 5")])
def test_an_edited_file_is_not_taken_for_the_function(tmp_path, monkeypatch, edit):
    text = "def f(x):\n    y = x\n    if x > 0:\n        y = x * 2\n        y = 5 - y\n    return y\n"
    path = tmp_path / f"edited_{len(edit[0])}_{ord(edit[0][0])}.py"
    path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(path.stem)
    path.write_text(text.replace(*edit) + "\n")
    with pytest.raises(dlop.Error, match="in f: its file has changed since it was defined"):
        dlop.elementwise(module.f)
