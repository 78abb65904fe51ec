"""How the CPU's back end uses threads: teams, forks, stacks, memory, and living beside PyTorch."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from helper_requests import Helpers

import dlop

# Runs each kind of parallel work, checks it, and gives the number of ranges in a parallel_for.
WORK = """
import os, signal, sys
import ml_dtypes
import numpy as np

def work():
    import dlop
    library, gemm_relu, conv_relu = (dlop.library.load(path) for path in sys.argv[1:])
    for rows in (8, 200):
        for dtype in (np.float32, np.float64):
            assert (gemm_relu.gemm_relu(np.ones((rows, 500), dtype), np.ones((500, 600), dtype)) == 500).all()
    x, w = np.ones((4, 16, 40, 40), np.float32), np.ones((16, 16, 3, 3), np.float32)
    assert (conv_relu.conv_relu(x, w) == 144).all()
    return len(set(library.ranges(np.zeros(1000, np.float32), grain=1).tolist()))

def long_sums(dtype):
    # A library may share these out along K. Every dtype holds their totals exactly.
    import dlop
    _, gemm_relu, conv_relu = (dlop.library.load(path) for path in sys.argv[1:])
    for rows in (4, 40):
        a, b = np.ones((rows, 1 << 15), dtype), np.ones((1 << 15, 2 * rows), dtype)
        assert (gemm_relu.gemm_relu(a, b) == 1 << 15).all()
    x, w, y = np.ones((8, 16, 34, 34), dtype), np.ones((16, 16, 3, 3), dtype), np.ones((8, 16, 32, 32), dtype)
    assert (conv_relu.conv_relu(x, w) == 144).all()
    grad_x, grad_w, grad_bias = conv_relu.conv_relu_backward(y, x, w, y, stride=1, padding=0, groups=1)
    assert (grad_x[..., 2:-2, 2:-2] == 144).all() and (grad_w == 8192).all() and (grad_bias == 8192).all()

FLOATS = np.float32, np.float64, np.float16, ml_dtypes.bfloat16

def use_torch():
    import torch
    assert torch.ones(1 << 22).sum() == 1 << 22

def work_in_child():
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(work())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""


@pytest.fixture(scope="module")
def run_script(plugin):
    paths = [str(plugin(name).__file__) for name in ("helpers", "gemm_relu", "conv_relu")]

    def run(script, **settings):
        command = [sys.executable, "-c", WORK + textwrap.dedent(script), *paths]
        subprocess.run(command, check=True, timeout=120, env=os.environ | {"OMP_NUM_THREADS": "2"} | settings)

    return run


@pytest.fixture
def set_threads():
    yield dlop.set_num_threads
    dlop.set_num_threads(0)


@pytest.mark.parametrize(
    "before",
    [
        "assert work() == 2; assert work_in_child() == 1; use_torch()",
        "use_torch(); assert work_in_child() == 1; assert 'dlop' not in sys.modules; assert work() == 2",
    ],
    ids=["dlop first", "torch first"],
)
def test_a_forked_child_runs_on_one_thread(run_script, before):
    run_script(f"{before}; assert work_in_child() == 1; assert work() == 2")


def test_a_limit_of_one_starts_no_thread(run_script):
    run_script("""
        import dlop
        before = set(os.listdir("/proc/self/task"))
        dlop.set_num_threads(1)
        assert work() == 1
        assert set(os.listdir("/proc/self/task")) == before
        dlop.set_num_threads(3)
        assert work() == 3
    """)


@pytest.mark.parametrize("asked", [0, 8])
@pytest.mark.parametrize("setting", ["OMP_THREAD_LIMIT=3", "OMP_DYNAMIC=true", "OMP_MAX_ACTIVE_LEVELS=0"])
def test_a_team_that_is_smaller_than_asked_for(run_script, setting, asked):
    script = f"import dlop; dlop.set_num_threads({asked}); [long_sums(dtype) for dtype in FLOATS]"
    run_script(script, OMP_NUM_THREADS="4", OMP_WAIT_POLICY="passive", **dict([setting.split("=")]))


def test_small_stacks(run_script):
    script = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import dlop
        threading.stack_size(128 << 10)
        with ThreadPoolExecutor(1) as pool:
            list(pool.map(long_sums, FLOATS))
    """
    run_script(script, OMP_STACKSIZE="128K")


@pytest.mark.parametrize(
    ("call", "shapes", "megabytes"),
    [
        ("gemm(np.ones((size, 256), np.float32), np.ones((256, 256), np.float32).T)", 2400, 16),
        ("gemm(np.ones((size, 32), FLOATS[3]), np.ones((32, 64), FLOATS[3]))", 500, 64),
        ("conv(np.ones((1, 8, 3, size + 2), np.float32), np.ones((8, 8, 3, 3), np.float32))", 500, 64),
        pytest.param(
            "gemm(np.ones((size, 32), FLOATS[3]), np.ones((32, 64), FLOATS[3]))",
            10**4,
            64,
            marks=pytest.mark.full,
        ),
    ],
)
def test_memory_does_not_grow_with_the_number_of_shapes(run_script, call, shapes, megabytes):
    script = f"""
        import dlop, resource
        gemm, conv = dlop.library.load(sys.argv[2]).gemm_relu, dlop.library.load(sys.argv[3]).conv_relu
        for size in range(1, {shapes}):
            {call}
            if size == 100:
                before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10
        assert grown < {megabytes}, grown
    """
    run_script(script, OMP_WAIT_POLICY="passive")


@pytest.mark.parametrize(("count", "grain", "ranges"), [(100, 1, 7), (100, 30, 3), (100, 51, 1), (0, 1, 0)])
def test_ranges_respect_the_grain(plugin, set_threads, count, grain, ranges):
    set_threads(7)
    starts = plugin("helpers").ranges(np.zeros(count, np.float32), grain=grain)
    firsts, sizes = np.unique(starts, return_counts=True)
    assert len(firsts) == ranges
    assert (sizes >= grain).all()
    np.testing.assert_array_equal(starts, np.repeat(np.cumsum(sizes) - sizes, sizes))


def test_follows_openmp_and_leaves_it_alone(plugin, set_threads):
    library = plugin("helpers")
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert len(set(library.ranges(np.zeros(99, np.float32), grain=1).tolist())) == 3
        set_threads(1)
        Helpers(library).gemm(*(np.ones((8, 8), np.float32) for _ in range(3)))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


@pytest.mark.full
def test_the_helpers_without_avx():
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("gemm", "conv", "elements")]
    command = [sys.executable, "-m", "pytest", "-q", *files]
    subprocess.run(command, check=True, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "SSE41"})
