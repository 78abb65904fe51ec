"""Each way to install dlop, from the sources to a running op."""

import re
import shutil
from pathlib import Path

import pytest
from installs import outside
from installs.outside import BUILD, CMAKE, GENERATOR, run
from installs.venvs import DEVELOPMENT_PACKAGES, IN_FRAMEWORKS, Venv, conda_python, through_ccache
from toolchain import ROOT, needs_toolkit

pytestmark = pytest.mark.full

NO_TOOLKIT = "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON"

LOAD_CUDA_MODULES = """
import ctypes, dlop, pathlib
for name, planner in {"cuda_gemm": "matmul", "cuda_conv": "conv", "elementwise_cuda": "elementwise"}.items():
    ctypes.CDLL(f"{dlop.__path__[0]}/lib/dlop/{name}.so")[f"dlop_{planner}_planner"]()
print(pathlib.Path("/proc/self/maps").read_text())
"""


def test_the_wheel_needs_only_numpy(installed):
    assert re.search("^Requires: numpy$", installed.run("pip", "show", "dlop-sdk"), re.MULTILINE)
    installed.assert_gemm_relu_runs_tuned()


def test_the_wheel_stands_alone(installed):
    outside.assert_stands_alone(installed.dlop, ROOT)
    modules = outside.CPU_MODULES | {"libgomp.so.1"}
    assert outside.names_in(installed.dlop / "lib/dlop") - outside.CUDA_MODULES == modules
    assert outside.names_in(installed.dlop / "licenses") == {"dlpack", "fmt", "libgomp", "nanobind", "onednn"}


def test_the_wheel_serves_c_projects(installed, tmp_path):
    outside.use_through_cmake(installed.run("dlop", "--cmake-dir").strip(), tmp_path / "cmake")
    outside.use_through_pkg_config(installed.dlop / "lib", tmp_path / "pkg-config")


def test_the_wheel_serves_each_framework(installed):
    installed.run("dlop", "build", "basics.c", "-o", "basics.so")
    assert installed.run("python", "-c", IN_FRAMEWORKS, DEVELOPMENT_PACKAGES, "basics.so") == "6.0 8.0 9.0\n"


@needs_toolkit
def test_the_wheel_prefers_nvidias_wheels_to_the_system(installed):
    def folders():
        maps = installed.run("python", "-c", LOAD_CUDA_MODULES)
        found = dict(re.findall(r"(?=/\S*/lib(cublasLt|cudnn|nvrtc)\.so)(\S+)", maps))
        assert len(found) == 3
        return {Path(path).is_relative_to(wheels.resolve()) for path in found.values()}

    wheels = DEVELOPMENT_PACKAGES / "nvidia"
    assert folders() == {False}
    (installed.packages / "nvidia").symlink_to(wheels)
    try:
        assert folders() == {True}
    finally:
        (installed.packages / "nvidia").unlink()


def test_a_later_python_builds_dlop(tmp_path):
    venv = Venv(tmp_path, conda_python("3.14.*", tmp_path) / "bin/python")
    venv.run("pip", "install", ROOT, **through_ccache(ROOT))
    assert (venv.dlop / "_native.cpython-314-x86_64-linux-gnu.so").is_file()
    venv.assert_gemm_relu_runs_tuned()


def test_pip_installs_the_last_commit_with_no_toolkit(tmp_path):
    """The clone has no build/, so its build fetches the native libraries."""
    venv = Venv(tmp_path)
    settings = {"TMPDIR": tmp_path, "CMAKE_ARGS": NO_TOOLKIT, **through_ccache(tmp_path)}
    venv.run("pip", "install", f"git+{ROOT.as_uri()}", **settings)
    venv.assert_gemm_relu_runs_tuned()
    outside.assert_stands_alone(venv.dlop, ROOT, tmp_path, "pip-build-env")
    assert outside.names_in(venv.dlop / "lib/dlop") == outside.CPU_MODULES
    assert {"libdlop_onnxruntime.so", "libdlop_xla.so"} <= outside.names_in(venv.dlop / "lib")


def test_cmake_installs_with_no_python_and_no_toolkit(tmp_path):
    build, prefix = BUILD / "install-trial", tmp_path / "prefix"
    options = [
        NO_TOOLKIT,
        "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON",
        "-DCMAKE_INSTALL_LIBDIR=lib/x86_64-linux-gnu",
    ]
    try:
        run(*CMAKE, "-S", ROOT, "-B", build, *GENERATOR, *options, cwd=tmp_path, **through_ccache(ROOT))
        run(*CMAKE, "--build", build, cwd=tmp_path, **through_ccache(ROOT))
        run(*CMAKE, "--install", build, "--prefix", prefix, cwd=tmp_path)
    finally:
        shutil.rmtree(build, ignore_errors=True)
    outside.assert_stands_alone(prefix, ROOT)
    (package,) = prefix.rglob("cmake/dlop")
    outside.use_through_cmake(package, tmp_path / "cmake")
    outside.use_through_pkg_config(package.parents[1], tmp_path / "pkg-config")
