"""Uses an installed dlop as a user would: outside the checkout, and with nothing activated."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import cmake
from toolchain import ROOT

BUILD = ROOT / "build"
CMAKE = [Path(cmake.CMAKE_BIN_DIR, "cmake")]
CTEST = [Path(cmake.CMAKE_BIN_DIR, "ctest")]
GENERATOR = ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={BUILD / 'venv/bin/ninja'}"]
PATH = os.pathsep.join(
    folder for folder in os.get_exec_path() if not Path(folder).absolute().is_relative_to(BUILD)
)

CPU_MODULES = {"libdnnl.so.3", "onednn.so", "openmp.so", "ops.so"}
CUDA_MODULES = {
    "backend_cuda.so",
    "check_cuda.so",
    "cuda_conv.so",
    "cuda_gemm.so",
    "elementwise_cuda.so",
    "ops_device2.so",
}


def run(*command, cwd, **settings):
    active = ("VIRTUAL_ENV", "PYTHONPATH", "LD_LIBRARY_PATH", "CMAKE_PREFIX_PATH")
    environment = {name: value for name, value in os.environ.items() if name not in active}
    environment |= {"PATH": PATH, "DLOP_CACHE_DIR": cwd / "cache", **settings}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_gemm_relu_runs_tuned(*command, cwd):
    """The command multiplies [[1, 2], [3, 4]] by [[1, -3], [2, 1.5]]."""
    printed = run(*command, cwd=cwd, LD_DEBUG="libs", LD_DEBUG_OUTPUT=cwd / "loader")
    assert "y = 5 0 11 0" in printed.splitlines()
    log = "".join(file.read_text() for file in cwd.glob("loader.*"))
    (modules,) = set(re.findall(r"calling init: (.*/dlop)/onednn\.so", log))
    assert f"calling init: {modules}/libdnnl.so.3" in log
    assert not Path(modules).is_relative_to(BUILD / "dev")


def copy_consumer(folder):
    shutil.copytree(ROOT / "tests/support/installs/consumer", folder)
    for example in ("basics/basics.c", "gemm_relu/gemm_relu.cpp"):
        shutil.copy(ROOT / "examples" / example, folder)


def use_through_cmake(prefix, folder):
    copy_consumer(folder)
    run(*CMAKE, "-B", "build", *GENERATOR, f"-DCMAKE_PREFIX_PATH={prefix}", cwd=folder)
    run(*CMAKE, "--build", "build", cwd=folder)
    assert_gemm_relu_runs_tuned("build/host", "build/gemm_relu.so", cwd=folder)
    assert re.search(r"dlop_check\.basics \.+ +Passed", run(*CTEST, "--test-dir", "build", cwd=folder))


def use_through_pkg_config(lib, folder):
    def flags(kind):
        return shlex.split(run("pkg-config", kind, "dlop", cwd=folder, PKG_CONFIG_PATH=lib / "pkgconfig"))

    copy_consumer(folder)
    run("c++", "-shared", "-fPIC", *flags("--cflags"), "gemm_relu.cpp", "-o", "gemm_relu.so", cwd=folder)
    run("cc", *flags("--cflags"), "host.c", *flags("--libs"), "-o", "host", cwd=folder)
    assert_gemm_relu_runs_tuned("./host", "gemm_relu.so", cwd=folder)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def assert_stands_alone(prefix, *sources):
    """No file names a folder in `sources`, even by a relative path, and run paths start from the file."""
    traces = [os.fsencode(f"{folder}/") for folder in sources] + [b"../../src/", b"../native/"]
    for path in prefix.rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            content = path.read_bytes()
            assert [trace for trace in traces if trace in content] == [], path
            if content.startswith(b"\x7fELF"):
                for folders in re.findall(r"path: \[(.*)\]", run("readelf", "-d", path, cwd=prefix)):
                    assert folders.startswith("$ORIGIN") and "" not in folders.split(":"), path
