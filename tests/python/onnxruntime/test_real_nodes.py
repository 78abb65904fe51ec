"""Nodes that are made by hand, for ops that write, take several lists, or take numbers as inputs."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx.helper import make_node

F32 = np.float32
W, G = [F32([1, 2]), F32([[3]])], [F32([4, 8]), F32([[2]])]


def test_a_written_input_is_a_result_and_does_not_change(run):
    given = [each.copy() for each in W]
    new = run("real.sgd_any", *given, *G, outputs=["a", "b"], lr=0.5)
    assert [each.tolist() for each in new] == [[-1, -2], [[2]]]
    assert [each.tolist() for each in given] == [[1, 2], [[3]]]


def test_a_written_initializer_or_shared_value_does_not_change(model, session):
    nodes = [
        make_node("Neg", ["x"], ["t"]),
        make_node("swap", ["t", "w"], ["a", "b"], domain="real"),
        make_node("Add", ["t", "a"], ["y"]),
    ]
    made = session(model(nodes, {"x": (F32, [2])}, ["y", "b"], {"w": W[0]}))
    for _ in range(2):
        assert_array_equal(made.run(None, {"x": G[0]}), [W[0] - G[0], -G[0]])


def test_numbers_as_inputs(model, session):
    nodes = [
        make_node("decay.changing", ["", "lr", "x"], ["t"], domain="real", step=2),
        make_node("head.changing", ["n", "t"], ["y"], domain="real"),
    ]
    made = session(model(nodes, {"lr": (F32, []), "n": (np.int64, []), "x": (F32, ["size"])}))
    x = F32([2, 4, 6])
    for lr, n in (0.5, 3), (3, 1), (1, 0), (2, 2):
        assert_array_equal(
            made.run(None, {"lr": np.array(lr, F32), "n": np.array(n), "x": x})[0], x[:n] * lr / 2
        )
    with pytest.raises(Exception, match=r"head: .*n <= N"):
        made.run(None, {"lr": np.array(1, F32), "n": np.array(4), "x": x})


def test_none(run):
    assert run("real.clamp", F32([-9, 9]))[0].tolist() == [-9, 6]
    assert run("real.clamp", F32([-9, 9]), lo=0.0, **{"dlop.none": "hi"})[0].tolist() == [0, 9]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run("real.sgd", W[0], G[0], G[0], lr=1.0), "sgd: "),
        (
            lambda run: run("real.clamp", W[0], **{"dlop.none": "x"}),
            "must name optional inputs and attributes; got 'x'",
        ),
        (
            lambda run: run("real.clamp", W[0], lo=1.0, **{"dlop.none": "lo"}),
            "'lo' has a value, but 'dlop.none' names it",
        ),
    ],
)
def test_a_wrong_node_is_refused(run, call, message):
    with pytest.raises(Exception, match=re.escape(message)):
        call(run)
