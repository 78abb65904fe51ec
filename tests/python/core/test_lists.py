"""Several lists, and lists of outputs that attributes count."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from numpy.testing import assert_array_equal

import dlop


@pytest.fixture(scope="module")
def real(plugin):
    return plugin("real")


def counting(shape, dtype="f"):
    return np.arange(np.prod(shape, dtype=int), dtype=dtype).reshape(shape)


@given(
    shapes=st.lists(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3), max_size=30),
    shift=st.booleans(),
)
def test_lists_lie_anywhere_and_share_shapes_entry_by_entry(real, shapes, shift):
    xs, counts = (
        [counting(shape) + at for at, shape in enumerate(shapes)],
        [counting(shape, "i") for shape in shapes],
    )
    ys, total, negated = real.mix(xs, np.float32(2), counts, np.float32(1) if shift else None)
    for x, count, y, minus in zip(xs, counts, ys, negated, strict=True):
        assert_array_equal(y, np.float32(x * 2 * count + shift), strict=True)
        assert_array_equal(minus, -x, strict=True)
    assert total == real.total(xs) == sum(x.sum() for x in xs)
    assert [each.shape for each in real.mix.infer(xs, ("f32", ()), counts)[2]] == shapes


@pytest.mark.parametrize("count", [0, 1, 40, pytest.param(10**5, marks=pytest.mark.full)])
def test_an_optimiser_writes_each_entry(real, count):
    weights = np.ones((count, 3), "f")
    for _ in range(2):
        real.sgd(list(weights[::-1]), list(counting((count, 3))[::-1]), 0.5)
    assert_array_equal(weights, 1 - counting((count, 3)))


def test_entries_that_share_memory(real):
    ws = [np.ones(3, "f") for _ in range(20)]
    real.sgd(ws, ws[-1:] + ws[:-1], 2.0)
    assert_array_equal(ws, -np.ones((20, 3)))
    with pytest.raises(dlop.ArgumentError, match=r"sgd: 'ws\[4\]' and 'ws\[20\]' are both written"):
        real.sgd([*ws, ws[4]], [np.ones(3, "f")] * 21, 1.0)
    assert_array_equal(ws, -np.ones((20, 3)))


def test_attributes_count_a_list_of_outputs(real):
    x = counting((2, 6))
    for ours, theirs in (
        (real.chunk(x, 3), np.split(x, 3, -1)),
        (real.split(x, [1, 0, 5]), np.split(x, [1, 1], -1)),
    ):
        assert [each.tolist() for each in ours] == [each.tolist() for each in theirs]
    out = [np.empty((2, 3), "f"), None]
    assert real.chunk(x, 2, out=out)[0] is out[0]
    assert_array_equal(real.split.vjp(x, [x[:, :1], None, x[:, 3:]], sizes=[1, 2, 3]), x * [1, 0, 0, 1, 1, 1])
    assert [each.shape for each in real.chunk.infer(("f32", ("B", "N")), 2)] == [("B", "N // 2")] * 2


def test_gradients_of_lists(real):
    xs, ws, grads = ([counting(shape) + at for shape in ((2,), (1, 3))] for at in range(3))
    for ours, factors in zip(real.products.vjp(xs, ws, grads), (ws, xs), strict=True):
        assert [each.tolist() for each in ours] == [
            (a * b).tolist() for a, b in zip(grads, factors, strict=True)
        ]


ONES = np.ones(3, "f")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops: ops.sgd([ONES], [ONES] * 3, 1), "sgd: 'gs' must have 1 arrays, as 'ws' has; got 3"),
        (
            lambda ops: ops.sgd.infer([ONES], [ONES] * 3, 1),
            "sgd: 'gs' must have 1 arrays, as 'ws' has; got 3",
        ),
        (
            lambda ops: ops.products([ONES, ONES], [ONES, ONES[:2]]),
            "products: 'ws[1]' must be f32[each *S=[3]], since 'xs[1]' is f32[3]; got f32[2]",
        ),
        (
            lambda ops: ops.split_backward([]),
            "split_backward: 'grad_ys' must have 1 to 1048576 arrays; got 0",
        ),
        (
            lambda ops: ops.split(ONES[:0], []),
            "split: 'ys' must have 1 to 1048576 tensors; got 0, since 'sizes' = []",
        ),
        (lambda ops: ops.chunk(ONES, 3, out=[ONES]), "chunk: 'out' must have 3 arrays; got 1"),
    ],
)
def test_a_refusal_gives_the_rule(real, call, message):
    with pytest.raises(dlop.ArgumentError) as caught:
        call(real)
    assert str(caught.value) == message
