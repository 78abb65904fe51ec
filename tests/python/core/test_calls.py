"""How arguments reach an op, and how its results come back."""

import inspect
import pydoc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy import float32 as f32

import dlop


def test_arguments_go_by_position_or_name(basics):
    a, b, y = np.array([1.0]), np.array([2.0]), np.empty(1)
    assert (
        basics.add(a, b) == basics.add(b=b, a=a) == basics.add(a, **{"".join(["ou", "t"]): None, "b": b}) == 3
    )
    assert basics.add(a, b, out=y) is y
    assert y == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lib, x: lib.add(x), "add: .*'b'"),
        (lambda lib, x: lib.add(x, x, x), "add: takes at most 2 positional arguments; got 3"),
        (lambda lib, x: lib.add(x, x, a=x), "add: 'a' is given twice"),
        (lambda lib, x: lib.add(x, x, key=(0, 0, 0)), "add: has no argument 'key'"),
        (lambda lib, x: lib.add(x, [1.0]), "add: 'b' must be an array; got list"),
        (lambda lib, x: lib.add(x, x.astype(f32), out=x), "add: 'b' .*f32"),
        (lambda lib, x: lib.add(x, x, out=(x, x)), "add: 'out' must have one entry for each"),
        (lambda lib, x: lib.add.vjp(x, x, x), "add: the op has no backward"),
        (lambda lib, x: lib.square.vjp(x, x, x), "square: vjp takes up to 1 inputs"),
        (lambda lib, x: lib.square.vjp(x), "square: vjp takes up to 1 inputs and then 1 gradients"),
    ],
)
def test_a_bad_call_is_refused_and_writes_nothing(basics, call, message):
    x = np.ones(1)
    with pytest.raises(dlop.ArgumentError, match=message):
        call(basics, x)
    assert x == 1


def test_attributes_of_every_type(bindings):
    given = bindings.attributes(
        -3, 2, np.True_, "é", torch.bfloat16, range(4), (1, f32(0.5)), [True], ["ab", "c"]
    )
    assert given.tolist() == [-3, 2, 1, 2, 16, 6, 1.5, 1, 3]
    assert bindings.attributes(np.int8(1)).tolist() == [1, 0.5, 0, 3, 32, 3, 0, 0, 0]
    assert bindings.attributes(*map(torch.tensor, (2, 0.25, True))).tolist()[:3] == [2, 0.25, 1]
    assert bindings.attributes(1, ints=np.array([4, 5]))[5] == 9
    assert {bindings.attributes(1, d=d)[4] for d in ("f16", "float16", np.float16, np.dtype("e"))} == {16}


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({}, "'i' is required"),
        ({"i": 1.0}, "'i' must be an int; got float"),
        ({"i": True}, "'i' must be an int; got bool"),
        ({"i": 2**63}, "'i' must fit in 64 bits"),
        ({"i": 1, "f": torch.ones((), requires_grad=True)}, "'f' must be a number; got a tensor that needs"),
        ({"i": 1, "f": np.ones(2)}, "'f' must be a float; got numpy.ndarray"),
        ({"i": 1, "b": 1}, "'b' must be a bool; got int"),
        ({"i": 1, "s": "a\0b"}, "'s' must not contain a null character"),
        ({"i": 1, "d": "f31"}, "'d' must have one of the dtypes bool, .*; got f31"),
        ({"i": 1, "ints": [1, "2"]}, "'ints' item 1 must be an int; got str"),
        ({"i": 1, "ints": range(2**40)}, "'ints' must have at most 1048576 items"),
        ({"i": 1, "strs": "ab"}, "'strs' must be a list; got str"),
    ],
)
def test_bad_attributes(bindings, attributes, message):
    with pytest.raises(dlop.ArgumentError, match=f"attributes: {message}"):
        bindings.attributes(**attributes)


def test_saved_outputs_are_hidden_but_reach_the_backward(bindings):
    down = np.empty((), f32)
    result = bindings.split(f32(5), out=(None, down))
    assert result == (6, 4)
    assert result[1] is down
    assert bindings.split.vjp(f32(5), f32(2), f32(1)) == 7 * 2 + 1
    assert bindings.split.vjp(f32(5), None, f32(1)) == 1


def test_variadic_tensors_are_lists(bindings):
    xs = [f32(1), f32(2), f32(3)]
    assert bindings.reverse(xs) == bindings.reverse.vjp(xs, xs) == [3, 2, 1]
    out = [np.empty((), f32) for _ in xs]
    bindings.reverse(xs, out=out)
    assert out == [3, 2, 1]
    with pytest.raises(dlop.ArgumentError, match="'xs' must be a list of arrays"):
        bindings.reverse(np.ones(3, f32))
    with pytest.raises(dlop.ArgumentError, match="'out' must have 3 arrays; got 2"):
        bindings.reverse(xs, out=out[:2])


@pytest.mark.parametrize("library", [np, torch])
def test_a_view_shares_memory_and_keeps_it(bindings, library):
    x = library.arange(6)
    y = bindings.reshape(x, [2, 3])
    y[1, 2] = 50
    assert x[5] == 50
    grad = library.arange(6).reshape(2, 3)
    assert bindings.reshape.vjp(x, grad, shape=[2, 3]).tolist() == list(range(6))
    del x
    assert y.tolist() == [[0, 1, 2], [3, 4, 50]]
    assert bindings.reshape(y.T, [6]).tolist() == [0, 3, 1, 4, 2, 50]
    assert bindings.reshape(y[:0], [3, 0]).shape == (3, 0)


@pytest.mark.parametrize("library", [np, torch])
def test_an_output_too_large_is_a_memory_error(bindings, library):
    with pytest.raises(dlop.OutOfMemoryError, match="fill: 'y' does not fit in memory"):
        bindings.fill(library.ones(()), 2**56)
    assert bindings.fill(library.ones(()), 2).tolist() == [1, 1]


def test_a_long_call_on_a_tiny_tensor_lets_other_threads_run(bindings):
    flags = np.zeros(2, np.uint8)

    def answer():
        while not flags[0]:
            pass
        flags[1] = 1

    thread = threading.Thread(target=answer)
    thread.start()
    for _ in range(100):
        bindings.handshake(np.zeros(2, np.uint8), 0)
    assert bindings.handshake(flags, 5000) is None
    thread.join()


def test_a_kernel_failure_is_an_error(bindings):
    with pytest.raises(dlop.Error, match="handshake: no answer"):
        bindings.handshake(np.zeros(2, np.uint8), 1)


def test_threads_share_an_op(bindings):
    def work(n):
        return all(np.array_equal(bindings.fill(f32(n), n), np.full(n, n)) for _ in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [1, 5, 40_000, 70_000]))


def test_calls_keep_no_references(basics):
    x = np.ones(2)
    before = sys.getrefcount(x)
    basics.add(x, x, out=x)
    basics.square.vjp(x, x)
    with pytest.raises(dlop.Error):
        basics.add(x, "")
    assert sys.getrefcount(x) == before


def test_inference(basics, bindings, plugin):
    assert basics.add.infer(("f32", ("N", 1)), np.ones(3, f32)) == dlop.TensorType("f32", ("N", 3))
    assert basics.nonzero.infer((torch.float64, ("N",))) == dlop.TensorType("i64", ("?0",))
    assert eval(bindings.pairs.infer(("i8", ("a - b",))).shape[0], {"a": 9, "b": 2}) == 4
    scalar = dlop.TensorType("f32", ())
    assert bindings.split.infer(scalar) == (scalar, scalar)
    assert bindings.reverse.infer([scalar] * 3) == [scalar] * 3
    assert bindings.fill.infer(scalar, n=4).shape == (4,)
    assert plugin("sparse").transpose.infer(("f32", ("M", 2), "row_sparse")) == (
        "f32",
        (2, "M"),
        "row_sparse",
    )
    with pytest.raises(dlop.ArgumentError, match="add: "):
        basics.add.infer(("f32", (2,)), ("f32", (3,)))
    with pytest.raises(dlop.ArgumentError, match="'x' must have a tuple of sizes as its shape; got 'batch'"):
        basics.square.infer(("f32", "batch"))


def test_help_comes_from_signatures(basics, plugin):
    assert str(inspect.signature(plugin("dropout").dropout)) == "(x, p=0.5, *, out=None, key=None)"
    assert repr(basics.add) == "<dlop op basics.add(a, b, *, out=None)>"
    for subject in basics, basics.add:
        text = pydoc.render_doc(subject, renderer=pydoc.plaintext)
        assert "add(a, b, *, out=None)" in text
        assert "add(a: T[...], b: T[...])" in text
    assert [name for name in dir(basics) if name[0] != "_"] == sorted(op.__name__ for op in basics)


def test_an_op_may_have_any_name(bindings):
    assert bindings.__name__ == "bindings"
    assert bindings.name(f32(1)) == bindings["__name__"](f32(1)) == 1
