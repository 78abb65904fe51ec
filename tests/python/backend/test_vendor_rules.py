"""What CUDA, cuBLASLt, cuDNN and XLA demand of a caller. The simulated device demands the same."""

import ctypes as c
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from devices.mirror import MirroredHelpers
from devices.runtimes import P
from helper_requests import BF16, E4M3, FLOATS, assert_close, exact, random
from toolchain import ROOT

import dlop


def on_a_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_a_helper_is_a_threads_first_work(runtime):
    """As it is on PyTorch's autograd thread."""
    gemm, conv = runtime.plugin("gemm_relu").gemm_relu, runtime.plugin("conv_relu").conv_relu
    x, y, z = runtime.array(np.eye(3) * 2), runtime.array(np.zeros((3, 3))), runtime.array([[[[0]]]])
    image = x.view((1, 1, 3, 3))
    on_a_new_thread(lambda: gemm(x, x, out=y))
    on_a_new_thread(lambda: conv(image, image, out=z))
    assert (y.tolist(), z.tolist()) == ((np.eye(3) * 4).tolist(), [[[[12]]]])


def test_a_thread_with_no_context_is_left_with_none(runtime):
    square, x = runtime.plugin("kernels").square, runtime.array([3], index=runtime.count - 1)

    def work():
        before = runtime.has_context()
        square(x, out=x)
        return before, runtime.has_context()

    assert on_a_new_thread(work) == (False, False)
    assert x.tolist() == [9]


def test_a_call_on_one_device_makes_no_context_on_another(simulated):
    ops, gemm = simulated.plugin("kernels"), simulated.plugin("gemm_relu").gemm_relu
    x = simulated.array([[3]], index=1)

    def work():
        uniform = simulated.plugin("dropout").uniform(x)
        return gemm(x, x), gemm.vjp(x, x, None, x)[0], ops.fourth_power(x.view((1,))), uniform

    work()  # so that the ops drop the plans that other tests made on device 0
    simulated.call("take_contexts_used")
    results = on_a_new_thread(work)
    assert simulated.call("take_contexts_used", gives=c.c_int) == 0b10
    assert [y.get().item() for y in results[:3]] == [9, 9, 81]


@pytest.mark.parametrize("batches", [65_280, 65_536, 131_077])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_a_batch_that_is_too_long_for_one_grid(device, batches, dtype):
    rng = np.random.default_rng(0)
    a, b, y = (random(rng, (batches, *shape), dtype) for shape in [(1, 3), (3, 2), (1, 2)])
    bias = random(rng, 2, dtype)
    expected = (exact(a) @ exact(b) + exact(y) + exact(bias)).relu()
    device.helpers().gemm(a, b, y, bias, beta=1, activation="relu")
    assert_close(y, expected, scale=1 + float(expected.max()))


@pytest.mark.parametrize("dtypes", [*((t, t) for t in FLOATS), (E4M3, BF16)], ids=lambda ts: ts[0].__name__)
@pytest.mark.parametrize("rows", [2, 256])
def test_nan_survives_a_relu_with_a_bias_and_beta(device, dtypes, rows):
    a, w = np.ones((rows, 32), dtypes[0]), np.ones((48, 32), dtypes[0])
    a[-1, 5] = np.nan
    bias, y = np.full(48, -40, dtypes[1]), np.ones((rows, 48), dtypes[1])
    bias[1] = np.nan
    expected = np.zeros(y.shape)
    expected[-1] = expected[:, 1] = np.nan
    helpers = device.helpers()
    for beta in (1, 0):
        helpers.gemm(a, w.T, y, bias, beta=beta, activation="relu")
        np.testing.assert_array_equal(y.astype(np.float64), expected)


@pytest.mark.parametrize(("rows", "fused"), [(5, 3), (50, 0)])
def test_a_relu_is_fused_by_the_kernels_that_keep_nan(simulated, rows, fused):
    """The stand-in's kernel for 16 rows or more loses it."""
    helpers = MirroredHelpers(simulated, simulated.plugin("helpers"))
    before = {what: simulated.counted(what) for what in ("fused", "probes")}
    for more in range(3):
        y = np.empty((rows + more, 64))
        helpers.gemm(np.ones((rows + more, 64)), -np.eye(64), y, activation="relu")
        assert not y.any()
    assert simulated.counted("fused") - before["fused"] == fused
    assert simulated.counted("probes") - before["probes"] <= 1


def test_a_convolution_is_planned_on_its_own_stream(runtime):
    conv = runtime.plugin("conv_relu").conv_relu
    for size in (5, 6):
        with runtime.on(runtime.new_stream()):
            x = runtime.array(np.ones((1, 1, size, size)))
            assert conv(x, x).get().round().item() == size**2
    assert runtime.faults() == []


FIRST_USE_UNDER_CAPTURE = """
import sys
import numpy as np
from devices.fixtures import runtime_of

runtime = runtime_of(sys.argv[1])
gemm, conv = runtime.plugin("gemm_relu").gemm_relu, runtime.plugin("conv_relu").conv_relu
square, dropout = runtime.plugin("kernels").square_slowly, runtime.plugin("dropout").dropout
x = runtime.array(np.zeros((3, 3)))
with runtime.capture() as graph:
    results = gemm(x, x), conv(x.view((1, 1, 3, 3)), x.view((1, 1, 3, 3)))
    results += square(x.view((9,)), floats=64), dropout(x, p=0)
x.set(np.eye(3) * 2)
graph.replay()
print([round(y.get().sum().item()) for y in results], runtime.faults())
"""


def test_handles_and_pools_are_made_under_capture(runtime):
    """In a new process, since each is made once."""
    path = os.pathsep.join([str(ROOT / "tests/support"), *sys.path])
    command = [
        sys.executable,
        "-c",
        FIRST_USE_UNDER_CAPTURE,
        "cuda" if runtime.name == "cuda" else "simulated",
    ]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.stdout == "[12, 12, 12, 6] []\n", done.stderr


def call_from_xla(simulated, x, budget, op=None, words=None):
    """By default `fourth_power`, which keeps its squares in workspace."""
    library, name = op or (simulated.plugin("kernels").__file__, "fourth_power")
    y = simulated.empty(x.shape, x.dtype)
    addresses = P(x.memory.address), P(y.memory.address)
    rest = (
        c.c_int64(x.size),
        P(simulated.streams[0].ptr),
        c.c_size_t(budget),
        P(None if words is None else words.memory.address),
    )
    error = simulated.call(
        "xla_call", os.fsencode(library), name.encode(), *addresses, *rest, gives=c.c_char_p
    )
    return y, error.decode()


def test_xla_reads_a_traced_number_in_the_streams_order(simulated):
    scale = Path(dlop.__file__).with_name("lib") / "dlop/ops.so", "scale"
    y, error = call_from_xla(simulated, simulated.array([1, 2]), 0, scale, simulated.array([2.5, 0]))
    assert (error, y.tolist()) == ("", [2.5, 5])


def test_xla_lends_workspace(simulated):
    y, error = call_from_xla(simulated, simulated.array(np.arange(16)), budget=1000)
    assert (error, y.tolist()) == ("", [n**4 for n in range(16)])


def test_xlas_refusal_is_passed_on(simulated):
    _, error = call_from_xla(simulated, simulated.array(np.arange(16)), budget=10)
    assert error == (
        "fourth_power: the context's allocator could not give 64 bytes on ext_dev:0; "
        "XLA could not allocate it: its pool is used up"
    )
