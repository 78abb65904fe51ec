"""What the wheels of scripts/wheel promise: an old system, each Python, and one OpenMP with PyTorch."""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from installs import outside
from installs.outside import BUILD, run
from installs.venvs import DEVELOPMENT_PACKAGES, IN_FRAMEWORKS, conda_python
from stacks.other_stacks import assert_tests_pass, stack
from toolchain import ROOT, needs_toolkit

import dlop

pytestmark = pytest.mark.full

WORK = BUILD / "manylinux"
NAME = f"dlop_sdk-{dlop.__version__}-{{}}-manylinux_2_28_x86_64.whl"

PRODUCTS = """
import dlop, numpy as np, os, pathlib
lib = dlop.library.load("gemm_relu.so")
a, b = np.random.default_rng(0).integers(-9, 9, (2, 512, 512)).astype("f")
assert (lib.gemm_relu(a, b) == np.maximum(a @ b, 0)).all()
try:
    lib.gemm_relu(a, b[1:])
except dlop.ArgumentError as error:
    print(error)
print(os.confstr("CS_GNU_LIBC_VERSION"), *{*pathlib.Path("/proc/self/maps").read_text().split()})
"""

ONE_OPENMP = """
import ctypes, dlop, numpy as np, os, pathlib, sys
lib = dlop.library.compile("gemm_relu.cpp")
sys.path.append(sys.argv[1])

def in_dlop():
    a = np.ones((512, 512), "f")
    assert (lib.gemm_relu(a, a) == 512).all()

def in_torch():
    import torch
    assert (torch.ones(1 << 20).exp() > 2).all()

def count_threads():
    return len(os.listdir("/proc/self/task"))

for name in sys.argv[2:]:
    globals()[f"in_{name}"]()

import torch
torch.set_num_threads(7)
before = count_threads()
in_dlop()
started = count_threads() - before
in_torch()
mapped = {word for word in pathlib.Path("/proc/self/maps").read_text().split() if "libgomp" in word}
print(started, count_threads() - before - started, *mapped)
"""


def test_there_is_one_wheel_for_python_3_11_and_one_for_the_rest(wheels):
    assert outside.names_in(wheels) == {NAME.format("cp311-cp311"), NAME.format("cp312-abi3")}
    for tags, suffix in [("cp311-cp311", "cpython-311-x86_64-linux-gnu"), ("cp312-abi3", "abi3")]:
        names = zipfile.ZipFile(wheels / NAME.format(tags)).namelist()
        binaries = {name for name in names if name.endswith(".so") and name.count("/") < 3}
        assert binaries == {
            *(f"dlop/{name}.{suffix}.so" for name in ("_native", "_torch_bridge")),
            *(f"dlop/lib/{name}.so" for name in ("libdlop", "libdlop_onnxruntime", "libdlop_xla")),
        }


def test_auditwheel_finds_their_tag_right(wheels):
    for wheel in wheels.iterdir():
        verdict = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel, cwd=wheels).split())
        assert int(re.search(r'following platform tag: "manylinux_2_(\d+)_x86_64"', verdict)[1]) <= 28


@needs_toolkit
def test_they_have_the_cuda_back_end(wheels):
    for wheel in wheels.iterdir():
        assert {Path(name).name for name in zipfile.ZipFile(wheel).namelist()} >= outside.CUDA_MODULES


@pytest.mark.usefixtures("wheels")
def test_no_binary_has_a_cpp_runtime_of_its_own():
    """What is linked statically must keep no state, or an exception could not cross to a framework."""
    stateful = {"__cxa_get_globals", "__cxa_throw", "__gxx_personality_v0", "_Unwind_RaiseException"}
    stateful |= {"_ZNSt6locale13_S_initializeEv", "_ZSt4cout", "_ZSt16generic_categoryv", "_Znwm"}
    binaries = [*(WORK / "tree/python/dlop/lib").rglob("*.so*")]
    defined = {*run("nm", "--defined-only", *binaries, cwd=ROOT).split()}
    assert "_ZSt28__throw_bad_array_new_lengthv" in defined
    assert defined & stateful == set()


@pytest.mark.parametrize("order", [("dlop", "torch"), ("torch", "dlop")], ids="-".join)
def test_pytorch_and_dlop_share_one_team_of_threads(installed, order):
    arguments = "-c", ONE_OPENMP, DEVELOPMENT_PACKAGES, *order
    by_dlop, by_torch, runtime = installed.run("python", *arguments, OMP_NUM_THREADS="2").split()
    first = installed.dlop / "lib/dlop" if order[0] == "dlop" else DEVELOPMENT_PACKAGES / "torch/lib"
    assert Path(runtime).parent.samefile(first)
    # PyTorch's setting has grown the team from 2 threads to 7 in dlop's call, and PyTorch has used that team.
    assert (by_dlop, by_torch) == ("5", "0")


def make_old_system(root, python, wheels):
    """It has glibc 2.28, GCC 7's runtimes, no OpenMP, and a Python whose own pip has installed dlop."""
    shutil.copytree(WORK / "runtimes/x86_64-conda-linux-gnu/sysroot/lib64", root / "lib64", symlinks=True)
    for name in ("libstdc++.so.6", "libgcc_s.so.1"):
        shutil.copy(WORK / "runtimes/lib" / name, root / "lib64")
    prefix = conda_python(python, root)
    run(prefix / "bin/python", "-m", "pip", "install", "--no-compile", "numpy", cwd=root)
    for pattern in ("libstdc++*", "libgcc_s*", "libgomp*"):
        for newer in prefix.glob(f"lib/{pattern}"):
            newer.unlink()
    shutil.copytree(wheels, root / "wheels", copy_function=os.link)
    outside.copy_consumer(root / "work")

    def inside(*command):
        enter = "unshare", "--map-root-user", "--mount", Path(outside.__file__).with_name("enter_root")
        return run(*enter, root, DEVELOPMENT_PACKAGES, "/python/bin/python", *command, cwd=root)

    inside("-m", "pip", "install", "--no-compile", "--no-index", "--find-links", "/wheels", "dlop-sdk")
    return inside


@pytest.fixture(scope="module")
def old_plugins(installed, tmp_path_factory):
    """The old system has no compiler."""
    folder, tool = tmp_path_factory.mktemp("plugins"), WORK / "compiler/bin/x86_64-conda-linux-gnu"
    for source in ("basics.c", "gemm_relu.cpp"):
        command = installed.bin / "dlop", "build", installed.folder / "sources" / source
        compilers = {"CC": f"{tool}-gcc", "CXX": f"{tool}-g++ -static-libstdc++"}
        run(*command, "-o", Path(source).with_suffix(".so"), cwd=folder, **compilers)
    return [*folder.glob("*.so")]


@pytest.mark.parametrize("python", ["3.11.*", "3.12.*", "*"], ids=["3.11", "3.12", "newest"])
def test_on_glibc_2_28(python, wheels, old_plugins, tmp_path):
    inside = make_old_system(tmp_path, python, wheels)
    for plugin in old_plugins:
        shutil.copy(plugin, tmp_path / "work")
    refusal, system = inside("-c", PRODUCTS).splitlines()
    assert refusal.startswith("gemm_relu: 'b' must be f32[K=512, N]")
    assert system.startswith("glibc 2.28 ") and "/lib64/libstdc++.so.6" in system.split()
    assert "/dlop/lib/dlop/libdnnl.so.3" in system and "/dlop/lib/dlop/libgomp.so.1" in system
    assert "0 findings" in inside("-m", "dlop", "check", "gemm_relu.so", "--quick", "--manylinux", "2_28")
    if python == "{}.{}.*".format(*sys.version_info):
        assert inside("-c", IN_FRAMEWORKS, "/frameworks", "basics.so") == "6.0 8.0 9.0\n"
    shutil.rmtree(tmp_path)


def test_the_stable_abi_passes_the_extensions_tests(wheels, tmp_path):
    later = stack("newest")
    wheel = wheels / NAME.format("cp312-abi3")
    run(
        BUILD / "venv/bin/uv",
        "pip",
        "install",
        "--no-deps",
        "--python",
        later.python,
        "--target",
        ".",
        wheel,
        cwd=tmp_path,
    )
    files = ["core/test_calls.py", "core/test_torch_tensors.py", "torch/test_direct_calls.py"]
    assert_tests_pass(later, tmp_path, [f"tests/python/{file}" for file in files])
