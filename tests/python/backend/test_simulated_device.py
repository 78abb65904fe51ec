"""The simulated device's own detectors, and what only it can show of the host and the CUDA back end."""

import ctypes as c
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from devices.mirror import MirroredHelpers
from devices.runtimes import P
from helper_requests import BF16, E4M3, assert_close, exact, random

import dlop

FREED = "work touched memory that is released, out of bounds or another device's"


def touch(simulated, address, stream=None):
    stream = P((stream or simulated.streams[0]).ptr)
    simulated.call("touch", P(address), stream)
    simulated.call("synchronize", stream)
    return simulated.faults()


def test_it_finds_a_wrong_stream_or_device(simulated):
    here, there = simulated.allocate(64, 0), simulated.allocate(64, 1)
    assert touch(simulated, here.address) == []
    assert touch(simulated, here.address, simulated.new_stream()) == ["work was queued on the wrong stream"]
    assert touch(simulated, there.address, simulated.streams[1]) == [
        "work was queued while another device was current"
    ]


def test_it_finds_memory_that_is_not_there(simulated):
    here, there = simulated.allocate(64, 0), simulated.allocate(64, 1)
    assert touch(simulated, there.address) == [FREED]
    assert touch(simulated, here.address + 64) == [FREED]
    with simulated.capture() as graph:
        simulated.call("touch", P(here.address), P(simulated.streams[0].ptr))
    address = here.address
    del here
    assert touch(simulated, address) == [FREED]
    graph.replay()
    simulated.synchronize()
    assert simulated.faults() == [FREED]


def test_it_finds_waits_and_leaks(simulated):
    stream = P(simulated.streams[0].ptr)
    with simulated.busy():
        simulated.call("wait", stream)
    with simulated.capture():
        simulated.call("wait", stream)
    simulated.call("take_workspace", c.c_size_t(1), stream)
    assert simulated.faults() == [
        "the host waited for the device", "a wait spoilt a capture", "workspace was never released"
    ]  # fmt: skip


def test_the_cpu_cannot_read_its_memory():
    module = Path(dlop.__file__).parent / "lib/dlop/backend_ext_dev.so"
    script = """if True:
        import ctypes as c, resource, sys
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        allocate = c.CDLL(sys.argv[1]).simulated_allocate
        allocate.restype = c.c_void_p
        c.string_at(allocate(0, c.c_size_t(8)), 8)"""
    assert subprocess.run([sys.executable, "-c", script, module]).returncode == -signal.SIGSEGV


def test_a_library_with_no_current_stream_is_waited_for(simulated):
    """As JAX is."""
    square = simulated.plugin("kernels").square_slowly
    library = SimpleNamespace(empty=lambda shape, dtype, device: simulated.empty(shape, dtype))
    with simulated.on(simulated.new_stream(default=True)):
        x = simulated.array([3])
        x.__array_namespace__ = lambda: library
        before = simulated.counted("workspace")
        with simulated.busy():
            y = square(x, floats=10)
        assert simulated.faults() == ["the host waited for the device"]
        assert (y.tolist(), simulated.counted("workspace") - before) == ([9], 1)


def test_libraries_on_different_streams_are_refused(simulated):
    x, by = simulated.array([1]), simulated.array([1])
    by.__class__ = type("Other", (type(x),), {"__array_namespace__": lambda self: None})
    with pytest.raises(
        dlop.ArgumentError, match="scale: 'by' is a Other, whose library works on another stream"
    ):
        simulated.plugin("kernels").scale(x, by)


def test_ranges_only_on_request(simulated):
    ops, x = simulated.plugin("kernels"), simulated.array([1])
    ops.square(x)
    dlop.cuda.set_nvtx(True)
    try:
        ops.fourth_power(x)
        with pytest.raises(dlop.Error, match="gave up"):
            ops.give_up(x)
    finally:
        dlop.cuda.set_nvtx(False)
    ops.square(x)
    names = simulated.call("take_traces", gives=c.c_char_p).decode().split()
    assert names == ["fourth_power", "square", "square", "give_up"]


def test_a_switch_takes_only_a_bool():
    with pytest.raises(dlop.ArgumentError, match="set_tf32: 'enabled' must be True or False; got 'no'"):
        dlop.cuda.set_tf32("no")


def test_plans_are_kept_for_each_alignment(simulated):
    gemm, x = simulated.plugin("gemm_relu").gemm_relu, simulated.array(np.ones(64 * 11))
    y = simulated.empty((6, 11), np.float32)
    before = simulated.counted("plans")
    for offset in (0, 4, 0, 4, 8):
        gemm(x.view((6, 2), offset=offset), x.view((2, 11)), x.view((11,)), out=y)
        assert (y.get() == 3).all()
    assert simulated.counted("plans") - before == 2


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (E4M3, BF16), (np.int8, np.float32)], ids=str)
@pytest.mark.parametrize("old", [False, True], ids=["new", "old"])
def test_what_a_gpu_lacks_is_made_up(simulated, dtypes, old):
    helpers, rng = MirroredHelpers(simulated, simulated.plugin("helpers")), np.random.default_rng(0)
    a, w = (random(rng, (32 + 16 * old, 32), dtypes[0]) for _ in range(2))
    bias, y = random(rng, len(w), dtypes[1]), np.empty((len(a), len(w)), dtypes[1])
    ones, total = np.ones((1, 1, 3 + old), BF16), np.empty((1, 1, 1), BF16)
    simulated.call("set_old", old)
    try:
        before = simulated.arrays_made
        helpers.gemm(a, w.T, y, bias, activation="relu")
        staged = simulated.arrays_made > before
        helpers.conv("forward", ones, ones, total)
    finally:
        simulated.call("set_old", False)
    assert_close(y, (exact(a) @ exact(w).T + exact(bias)).relu())
    assert staged == (old or dtypes[0] == np.int8)
    assert total.item() == 3 + old
