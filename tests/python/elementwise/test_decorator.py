"""A decorated function as an object: its library, its saved plugin, and its cache."""

import copy
import inspect
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from toolchain import run

import dlop


@dlop.elementwise
def leaky(x: float, slope: float = 0.5) -> float:
    """Lets a little through."""
    return x if x > 0 else slope * x


X = np.array([-2, 3], np.float32)
PROGRAM = """
import numpy, dlop

@dlop.elementwise
def twice(x):
    return 2 * x

print(twice(numpy.ones(1))[0])
"""


def test_it_looks_like_its_function():
    assert (leaky.__name__, leaky.__doc__) == ("leaky", "Lets a little through.")
    assert list(inspect.signature(leaky).parameters) == ["x", "slope"]
    assert copy.deepcopy(leaky) is leaky


def test_its_library_is_an_ordinary_one():
    assert [op.__name__ for op in leaky.library] == ["leaky", "leaky_backward"]
    assert leaky(X).tolist() == leaky.library.leaky(X).tolist() == [-1, 3]
    assert leaky.vjp(X, X, slope=2).tolist() == [-4, 3]
    assert leaky.infer(("f16", ["n", 3])).shape == ("n", 3)


def test_the_saved_plugin_stands_alone(tmp_path):
    leaky(X)
    path = tmp_path / "a léaky one.so"
    leaky.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert "python" not in run("readelf", "-d", path).lower()
    assert run("nm", "-D", "--defined-only", path).split()[2:] == ["dlop_plugin_entry"]
    library = dlop.library.load(path)
    assert (library.__name__, library.leaky(X).tolist()) == ("leaky", [-1, 3])
    with pytest.raises(dlop.Error, match=r"cannot write .*No such file"):
        leaky.save(tmp_path / "missing/leaky.so")


def test_processes_share_a_cache_that_a_killed_build_has_used(tmp_path):
    (tmp_path / "twice.py").write_text(PROGRAM)
    cache = tmp_path / "cache/plugins"

    def start():
        environment = os.environ | {"DLOP_CACHE_DIR": str(cache.parent), "CXXFLAGS": "-DDLOP_PORTABLE"}
        command = [sys.executable, tmp_path / "twice.py"]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, process_group=0)

    with start() as killed:
        while killed.poll() is None and not list(cache.glob("building-*/*.ii")):
            time.sleep(0.005)
        os.killpg(killed.pid, signal.SIGKILL)
    assert not list(cache.glob("*/plugin.so"))

    assert [process.communicate()[0] for process in [start(), start()]] == ["2.0\n"] * 2
    (built,) = cache.glob("*/plugin.so")
    before = built.stat().st_mtime_ns
    assert start().communicate()[0] == "2.0\n"
    assert [each.stat().st_mtime_ns for each in cache.glob("*/plugin.so")] == [before]


def test_pytorch_takes_it_as_any_other_op():
    x = torch.tensor([-2.0, 3.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(leaky, x)
    torch.library.opcheck(dlop.torch.register(leaky.library).leaky.default, (x, 0.25))


def test_the_first_call_may_be_under_torch_compile():
    fresh = dlop.elementwise(leaky.__wrapped__)
    compiled = torch.compile(lambda f, x: f(x, slope=0.25) + 1, backend="eager", fullgraph=True)
    assert compiled(fresh, torch.from_numpy(X)).tolist() == [0.5, 4]


def test_the_slope_of_a_division_by_any_constant():
    @dlop.elementwise
    def quotients(a: float, b: float, c: float, d: float) -> float:
        return a / -3 + b / 1e-40 + c / 3e38 + d / 7e20

    divisors = np.float32([-3, 1e-40, 3e38, 7e20])
    x, grad = np.ones(4, np.float32), np.float32([1, 1e-30, 1e30, 0])
    with np.errstate(over="ignore"):
        expected = grad / divisors[:, None]
    np.testing.assert_allclose(quotients.vjp(x, x, x, x, grad), expected, rtol=2e-7)
