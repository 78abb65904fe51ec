"""examples/llm, in Python and in C++, against PyTorch's own functions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from devices.mirror import MirroredLibrary
from rowwise_tools import llm

import dlop


def rotated(x):
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)


# Each one's inputs: a row with `...`, a shared row, or a label.
CASES = {
    "rms_norm": ("rw", lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)),
    "layer_norm": ("rww", lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
    "softmax": ("r", lambda x: x.softmax(-1)),
    "rope": ("rww", lambda x, cos, sin: x * cos + rotated(x) * sin),
    "swiglu": ("rr", lambda gate, up: F.silu(gate) * up),
    "cross_entropy": ("rl", lambda z, label: F.cross_entropy(z, label, reduction="none")),
}
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def inputs(name, rows, length, dtype):
    generator = torch.Generator().manual_seed(length)
    labels = torch.randint(length, (rows,), generator=generator).index_fill(0, torch.arange(1, rows, 3), -100)
    shapes = {"r": (rows, length), "w": (length,)}
    return [
        labels if kind == "l" else torch.randn(shapes[kind], generator=generator).to(dtype)
        for kind in CASES[name][0]
    ]


def compare(op, name, rows, length, dtype):
    given = inputs(name, rows, length, dtype)
    exact = [x.double().clone().requires_grad_() if x.is_floating_point() else x for x in given]
    expected = CASES[name][1](*exact)
    grad = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    expected.backward(grad.double())
    grads = op.vjp(*given, grad)
    ours = [op(*given), *(grads if isinstance(grads, tuple) else [grads])]
    for mine, theirs in zip(ours, [expected.detach(), *(x.grad for x in exact)], strict=True):
        if theirs is None:
            assert mine is None
            continue
        assert mine.dtype == dtype
        torch.testing.assert_close(
            mine.double(), theirs, rtol=0, atol=TOLERANCES[dtype] * max(theirs.abs().max(), 1e-3)
        )


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", CASES)
def test_each_matches_pytorch(plugin, name, dtype):
    for op in getattr(llm, name), plugin("llm")[name]:
        for rows, length in (1, 4), (5, 33), (700, 128), (3, 2500):
            compare(op, name, rows, length, dtype)


@pytest.mark.parametrize("name", CASES)
def test_a_row_of_a_million_is_accurate(name):
    compare(getattr(llm, name), name, 2, 10**6, torch.float32)


def test_sums_of_a_million_equal_terms_do_not_drift():
    x, w = np.full((10**6, 2), 0.1, np.float32), np.ones(2, np.float32)
    np.testing.assert_allclose(llm.layer_norm.vjp(x, w, w, x)[2], 1e5, rtol=2e-6)
    np.testing.assert_allclose(llm.rms_norm(x[:, 0], x[:, 1], eps=0), 0.1, rtol=1e-6)


@pytest.mark.parametrize("shape", [(999, 300), (3, 100_001)])
def test_no_bit_depends_on_the_threads(shape):
    x, w, b = inputs("layer_norm", *shape, torch.float32)
    found = []
    try:
        for threads in 1, 2, 3:
            dlop.set_num_threads(threads)
            found.append([llm.layer_norm(x, w, b), *llm.layer_norm.vjp(x, w, b, x.flip(0))])
    finally:
        dlop.set_num_threads(0)
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=0, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_on_a_device(plugin, runtime, name):
    op = getattr(MirroredLibrary(runtime, plugin("llm")), name)
    # Part of a warp takes each row, and then a block. The odd rows start between packets.
    compare(op, name, 19, 33, torch.bfloat16)
    compare(op, name, 9, 2500, torch.float32)


@pytest.mark.slow_to_simulate
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("rows", "length", "dtype"),
    [
        (300, 1, torch.float32),
        (70, 64, torch.float16),
        (9, 1000, torch.bfloat16),
        (9, 1000, torch.float64),
        (2, 50_257, torch.bfloat16),
    ],
    ids=str,
)
def test_each_size_of_group_on_a_device(plugin, runtime, name, rows, length, dtype):
    compare(getattr(MirroredLibrary(runtime, plugin("llm")), name), name, rows, length, dtype)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("shape", [(1, 2**31 + 9), (2**19 + 1, 4096)], ids=["a row", "all rows"])
def test_more_elements_than_an_int_holds(plugin, shape):
    x = torch.full(shape, -torch.inf, dtype=torch.bfloat16, device="cuda")
    x[:, -1] = 0
    y = plugin("llm").softmax(x, out=torch.full_like(x, 7))
    assert (y[:, -1] == 1).all() and not y[:, :-1].any()


@pytest.mark.parametrize("label", [7, -8, 2**40])
def test_a_label_out_of_range_is_refused(plugin, runtime, label):
    z, labels = np.zeros((3, 7), np.float32), np.array([0, label, -100])
    for op in llm.cross_entropy, MirroredLibrary(runtime, plugin("llm")).cross_entropy:
        message = f"cross_entropy.*: 'label' is out of range: a row of 7 elements takes -7 to 6; got {label}"
        with pytest.raises(dlop.Error, match=message):
            op(z, labels)
        with pytest.raises(dlop.Error, match=message):
            op.vjp(z, labels, z[:, 0])


def test_masked_and_ignored_rows_stay_finite():
    z = np.array([[0, -np.inf, 1], [np.nan, np.inf, 0]], np.float32)
    grad, _ = llm.cross_entropy.vjp(z, np.array([2, -100]), np.ones(2, np.float32))
    np.testing.assert_allclose(grad, [[0.268941, 0, -0.268941], [0, 0, 0]], atol=1e-6)
    np.testing.assert_allclose(
        llm.softmax.vjp(z[0], np.float32([1, 5, 0])), [0.196612, 0, -0.196612], atol=1e-6
    )


def test_each_call_follows_its_own_attributes_and_lengths(plugin):
    for length, eps in (4, 0.0), (4, 3.0), (9, 3.0), (4, 3.0), (4, 0.0):
        x = np.ones(length)
        np.testing.assert_allclose(plugin("llm").rms_norm(x, x, eps=eps), x / np.sqrt(1 + eps))


def test_any_layout_and_no_rows():
    x, w = (
        np.random.default_rng(0).normal(size=(4, 40, 6)).astype(np.float32),
        np.linspace(1, 2, 80, dtype=np.float32),
    )
    strided = x.transpose(2, 0, 1)[::-1, :, ::-1], w[::2]
    dense = [np.ascontiguousarray(each) for each in strided]
    out = np.zeros((6, 4, 80), np.float32)
    llm.rms_norm(*strided, out=out[..., 1::2])
    np.testing.assert_array_equal(out[..., 1::2], llm.rms_norm(*dense))
    assert not out[..., ::2].any()
    none = dense[0][:0]
    assert llm.rms_norm.vjp(none, dense[1], none)[1].tolist() == [0] * 40
