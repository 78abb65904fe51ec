"""Fresh virtual environments, into which the trials install dlop."""

import json
import sys
import sysconfig
from pathlib import Path

from installs import outside
from installs.outside import BUILD, CMAKE, run
from toolchain import ROOT

DEVELOPMENT_PACKAGES = Path(sysconfig.get_path("purelib"))

GEMM_RELU = """
import dlop, numpy as np
lib = dlop.library.compile("gemm_relu.cpp")
y = lib.gemm_relu(np.float32([[1, 2], [3, 4]]), np.float32([[1, -3], [2, 1.5]]))
print("\\ny =", *(f"{value:g}" for value in y.flat))
"""

IN_FRAMEWORKS = """
import json
import sys
import dlop
sys.path.append(sys.argv[1])
import jax, onnx.parser, onnxruntime, torch
lib = dlop.library.load(sys.argv[2])

x = torch.tensor([3.0], requires_grad=True)
dlop.torch.register(lib).square(x).backward()
options = onnxruntime.SessionOptions()
dlop.onnxruntime.register(lib, options)
model = onnx.parser.parse_model(
    '<ir_version: 10, opset_import: ["": 18, "basics": 1]>'
    'g (float[1] x) => (float[1] y) { y = basics.square(x) }'
)
(y,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x.detach().numpy()})
print(x.grad.item(), jax.grad(dlop.jax.register(lib).square)(4.0), y.item())
"""


def through_ccache(base):
    """With the development build's tools and flags, and paths relative to `base`, most files are cached."""
    ccache = BUILD / "native/bin/ccache"
    launchers = {f"CMAKE_{language}_COMPILER_LAUNCHER": ccache for language in ("C", "CXX", "CUDA")}
    tools = {"CMAKE_EXECUTABLE": CMAKE[0], "CC": "cc", "CXX": "c++", "CXXFLAGS": "-Werror"}
    return {**launchers, **tools, "CCACHE_BASEDIR": base}


def system_python():
    """It, if it is new enough and has its headers and `venv`; otherwise the one that runs the tests."""
    probe = "import ensurepip, os, sys, sysconfig as s; assert sys.version_info >= (3, 11);"
    probe += "os.stat(s.get_path('include') + '/Python.h')"
    try:
        run("/usr/bin/python3", "-c", probe, cwd=ROOT)
    except (AssertionError, FileNotFoundError):
        return sys.executable
    return "/usr/bin/python3"


def conda_python(wanted, folder):
    """Installs conda-forge's Python of those versions, and gives its prefix."""
    environment = folder / "environment.yml"
    with_gil = f"python[version='{wanted}', build='^.*_(cpython|cp3[0-9]+)$']"
    environment.write_text(json.dumps({"channels": ["conda-forge"], "dependencies": [with_gil, "pip"]}))
    run(sys.executable, ROOT / "scripts/install_native.py", environment, folder / "python", cwd=folder)
    return folder / "python"


class Venv:
    def __init__(self, folder, python=None):
        run(python or system_python(), "-m", "venv", "venv", cwd=folder)
        self.folder, self.bin = folder, folder / "venv/bin"
        (self.packages,) = folder.glob("venv/lib/python*/site-packages")
        self.dlop = self.packages / "dlop"
        outside.copy_consumer(folder / "sources")

    def run(self, command, *arguments, **settings):
        return run(self.bin / command, *arguments, cwd=self.folder / "sources", PIP_COMPILE="0", **settings)

    def install_dlop(self, wheels):
        """pip chooses among the wheels in that folder, as the manual has it."""
        self.run("pip", "install", "numpy")
        self.run("pip", "install", "--no-index", "--find-links", wheels, "dlop-sdk")

    def assert_gemm_relu_runs_tuned(self):
        outside.assert_gemm_relu_runs_tuned(self.bin / "python", "-c", GEMM_RELU, cwd=self.folder / "sources")
