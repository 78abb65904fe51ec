"""How the CPU's back end uses threads: limits, forks, and living beside PyTorch."""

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

    def run(script):
        command = [sys.executable, "-c", WORK + textwrap.dedent(script), *paths]
        subprocess.run(command, check=True, timeout=120, env=os.environ | {"OMP_NUM_THREADS": "2"})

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
    files = [Path(__file__).with_name(f"test_helpers_{name}.py") for name in ("gemm", "conv", "elements")]
    command = [sys.executable, "-m", "pytest", "-q", *files]
    subprocess.run(command, check=True, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "SSE41"})
