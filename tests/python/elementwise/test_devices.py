"""Kernels written from a graph, on the simulated device and on a GPU, against the loops of the CPU."""

import math

import numpy as np
import pytest
import torch
from devices.mirror import MirroredLibrary
from elementwise_tools import EXPRESSIONS, SPECIAL, math_functions, one_plugin

import dlop


@dlop.elementwise
def blend(a, b, scale=2.0, shift: int = 1):
    return math.inf if a > 1e3 else a * scale + b * a + shift


@pytest.fixture
def ops(runtime):
    return MirroredLibrary(runtime, blend.library)


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_each_dtype_gives_the_cpus_bits(ops, dtype):
    a, b = (torch.from_numpy(each).to(dtype) for each in numbers(2, 9001, dtype=np.float64))
    a[:3] = torch.tensor([2e3, math.nan, -math.inf])
    for count in (1, 4096, 9001):
        arrays = a[:count].clone(), b[:count].clone()
        ours = ops.blend(*arrays, scale=0.3)
        torch.testing.assert_close(ours, blend(*arrays, scale=0.3), rtol=0, atol=0, equal_nan=True)


LAYOUTS = {
    "misaligned": lambda: (numbers(5001)[1:], numbers(5000)),
    "scalar": lambda: (numbers(5000), numbers()),
    "row": lambda: (numbers(70, 64), numbers(64)),
    "odd row": lambda: (numbers(70, 63), numbers(63)),
    "column": lambda: (numbers(70, 64), numbers(70, 1)),
    "padded": lambda: (numbers(70, 68)[:, :64], numbers(70, 65)[:, :64]),
    "transposed": lambda: (numbers(8, 30, 20).transpose(2, 0, 1), numbers(20, 8, 30)[::-1, :, ::-1]),
    "empty": lambda: (numbers(0, 3), numbers(3)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(ops, layout):
    a, b = LAYOUTS[layout]()
    np.testing.assert_array_equal(ops.blend(a, b), a * 2 + b * a + 1)


def test_in_place_touches_nothing_else(ops):
    buffer = np.full((80, 66), 2, np.float16)
    x = buffer[:, 1:-1]
    ops.blend(x, x, out=x)
    np.testing.assert_array_equal(buffer, np.tile([2, *[9] * 64, 2], (80, 1)))


def test_a_broadcast_inputs_gradient_is_summed(ops):
    a, b, grad = numbers(70, 64), numbers(64), numbers(1, 70, 64)[0]
    grad_a, grad_b = ops.blend.vjp(a, b, grad)
    np.testing.assert_allclose(grad_a, grad * (2 + b), atol=1e-5)
    np.testing.assert_allclose(grad_b, (grad * a).sum(0), atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.full)])
def test_every_function(runtime, tmp_path, dtype):
    library = one_plugin("math_widest", [math_functions(tmp_path).chosen])
    mirrored = MirroredLibrary(runtime, library)
    x, y = np.array(np.meshgrid(SPECIAL, SPECIAL), dtype)
    tolerance = {"rtol": 16 * np.finfo(dtype).eps, "atol": np.finfo(dtype).tiny}
    for which, name in enumerate(EXPRESSIONS):
        np.testing.assert_allclose(
            mirrored.chosen(x, y, which), library.chosen(x, y, which), **tolerance, err_msg=name
        )


def test_it_runs_in_its_streams_order(runtime):
    with runtime.on(runtime.new_stream()):
        x, y = runtime.array([1]), runtime.array([0])
        blend(x, x, out=y)
        with runtime.busy():
            blend(x.set([2]), x, out=y)
        assert y.tolist() == [9]


def test_a_graph_may_hold_a_kernels_first_use(runtime):
    x = runtime.array([2, 2, 2], np.float64)
    with runtime.capture() as graph:
        y = blend(x.view((2,), (16,)), x.view((2,)))
    x.set([3, 1, 4])
    graph.replay()
    assert y.tolist() == [16, 13]


@pytest.mark.gpu
@pytest.mark.full
def test_more_elements_than_an_int_holds():
    x = torch.zeros(2**31 + 1, dtype=torch.float16, device="cuda")
    x[[0, -1]] = 2
    assert blend(x, x, out=x)[[0, 1, -2, -1]].tolist() == [9, 1, 1, 9]
