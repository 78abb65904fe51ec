"""The bridge in a C++ program, and beside the other frameworks in one process."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import dlop

ROOT = Path(__file__).resolve().parents[3]
BUILD = ROOT / "build/dev"


@pytest.fixture(scope="module")
def fourth_power(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    nodes = [make_node("square", "x", "t", domain="basics"), make_node("square", "t", "y", domain="basics")]
    onnx.save(model(nodes, {"x": (np.float32, ["n"])}), path)
    return path


def test_a_cpp_program_needs_no_python(basics, fourth_power):
    """It links the oldest release of ONNX Runtime that the bridge serves."""
    subprocess.run(["cmake", "--build", BUILD, "--target", "run_model"], check=True, capture_output=True)

    def run_model(plugin):
        command = [
            BUILD / "examples/run_model",
            dlop.onnxruntime.bridge_path(),
            plugin,
            fourth_power,
            "2",
            "-3",
        ]
        environment = {"LD_DEBUG": "files"}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    done = run_model(basics.__file__)
    assert (done.returncode, done.stdout.split()) == (0, ["16", "81"])
    assert "libdlop.so" in done.stderr
    assert "libpython" not in done.stderr
    assert "run_model: cannot load 'missing.so'" in run_model("missing.so").stderr


ALL_THREE = """
import importlib, sys
import numpy as np
import dlop
assert not {"jax", "torch", "onnxruntime"} & set(sys.modules)
for name in sys.argv[3:]:
    importlib.import_module(name)
import jax, onnxruntime, torch

lib = dlop.library.load(sys.argv[1])
options = onnxruntime.SessionOptions()
dlop.onnxruntime.register(lib, options)
session = onnxruntime.InferenceSession(sys.argv[2], options)
in_torch, in_jax = dlop.torch.register(lib).gemm_relu, jax.jit(dlop.jax.register(lib).gemm_relu)
a, b = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
for _ in range(3):
    for y in in_torch(torch.tensor(a), torch.tensor(b)), in_jax(a, b), session.run(None, {"a": a, "b": b})[0]:
        np.testing.assert_allclose(y, np.maximum(a @ b, 0), atol=1e-3)
mapped = {line.split()[-1] for line in open("/proc/self/maps")}
print(*(sum(name in path for path in mapped) for name in ("/libdlop.so", "/libgomp")))
"""


@pytest.mark.parametrize(
    "order", ["jax onnxruntime torch", pytest.param("torch onnxruntime jax", marks=pytest.mark.full)]
)
def test_all_three_frameworks_share_one_host_and_one_openmp(plugin, model, tmp_path, order):
    square = (np.float32, [256, 256])
    graph = model([make_node("gemm_relu", "ab", "y", domain="gemm_relu")], {"a": square, "b": square})
    onnx.save(graph, tmp_path / "model.onnx")
    arguments = [plugin("gemm_relu").__file__, tmp_path / "model.onnx", *order.split()]
    done = subprocess.run([sys.executable, "-c", ALL_THREE, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["1", "1"]), done.stderr
