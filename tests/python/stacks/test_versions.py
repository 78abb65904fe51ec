"""The newest compilers, and the oldest and newest frameworks that dlop claims to serve."""

import re
import shutil
import sys
import tomllib
from importlib import metadata
from itertools import chain
from pathlib import Path

import pytest
from installs.outside import BUILD, CMAKE, GENERATOR, run
from packaging.requirements import Requirement
from stacks.other_stacks import assert_tests_pass, stack
from toolchain import ROOT

BRIDGES = [f"tests/python/{name}" for name in ("torch", "jax", "onnxruntime")]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = {
    extra: [Requirement(text) for text in texts]
    for extra, texts in PROJECT["project"]["optional-dependencies"].items()
}


def test_the_cuda_extra_keeps_to_a_folder_that_only_cuda_13_has():
    """Any other of NVIDIA's folders is shared with the wheels for CUDA 12, whose files pip would replace."""
    for requirement in EXTRAS["cuda"]:
        files = [file for file in metadata.files(requirement.name) if ".dist-info" not in file.parts[0]]
        assert {file.parts[:2] for file in files} == {("nvidia", "cu13")}, requirement.name


@pytest.mark.full
def test_no_extra_changes_a_file_of_a_gpu_users_packages(tmp_path):
    """They are a PyTorch for CUDA 12 and ONNX Runtime's build for GPUs."""
    uv, python = BUILD / "venv/bin/uv", tmp_path / "bin/python"
    run(uv, "venv", "--python", sys.executable, tmp_path, cwd=ROOT)
    run(uv, "pip", "install", "--python", python, "torch==2.10.*", "onnxruntime-gpu", cwd=ROOT)
    folders = [str(folder) for folder in tmp_path.glob("lib/python*/site-packages")]

    def files():
        return {(each.name, each.version): set(each.files) for each in metadata.distributions(path=folders)}

    before = files()
    assert {"nvidia-cudnn-cu12", "onnxruntime-gpu"} <= {name for name, _ in before}
    run(uv, "pip", "install", "--python", python, *map(str, chain(*EXTRAS.values())), cwd=ROOT)
    after, theirs = files(), set().union(*before.values())
    assert before.keys() < after.keys()
    assert {
        added: after[added] & theirs for added in after.keys() - before.keys() if after[added] & theirs
    } == {}
    shutil.rmtree(tmp_path)


@pytest.mark.full
def test_the_oldest_frameworks():
    oldest = stack("oldest")
    found = {each.name: each.version for each in metadata.distributions(path=[str(oldest.packages)])}
    for requirement in (*EXTRAS["torch"], *EXTRAS["jax"], *EXTRAS["onnx"]):
        (claim,) = requirement.specifier
        assert f"{found[requirement.name]}.".startswith(f"{claim.version}."), requirement
    # As docs/pytorch.md says, the compiler of PyTorch 2.10 cannot read a `lib.op` that a module holds.
    unclaimed = "--deselect=tests/python/torch/test_compile.py::test_export[True-True]"
    assert_tests_pass(oldest, BUILD / "dev/python", BRIDGES, unclaimed)


def build_all(name, c, cxx, *options):
    """With the development build's settings, so warnings are errors. nvcc keeps the system's compiler."""
    newest, tree = stack("newest"), BUILD / name
    options += (f"-DCMAKE_C_COMPILER={newest.tools / c}", f"-DCMAKE_CXX_COMPILER={newest.tools / cxx}")
    # On the system's glibc, since the C++ tests need a newer one than conda's sysroot has.
    system = "--sysroot=/ -B/usr/lib/x86_64-linux-gnu -idirafter/usr/include/x86_64-linux-gnu"
    options += (f"-DCMAKE_C_FLAGS={system}", f"-DCMAKE_CXX_FLAGS={system}")
    options += (f"-DPython_EXECUTABLE={newest.python}", "--fresh")
    run(*CMAKE, "--preset", "dev", "-B", tree, *GENERATOR, *options, cwd=ROOT)
    run(*CMAKE, "--build", tree, "--", "-k", "0", cwd=ROOT)
    for source in (ROOT / "python/dlop").iterdir():
        link = tree / "python/dlop" / source.name
        link.unlink(missing_ok=True)
        link.symlink_to(source)
    return tree


@pytest.fixture(scope="module")
def by_gcc():
    """As in a wheel, the JAX bridge has the header of the oldest jaxlib."""
    settings = (BUILD / "dev/CMakeCache.txt").read_text()
    header = Path(re.search(r"^DLOP_XLA_INCLUDE_DIR:PATH=(.*)", settings, re.MULTILINE)[1])
    return build_all("newest-gcc", "gcc", "g++", f"-DDLOP_XLA_INCLUDE_DIR={header}")


@pytest.mark.full
def test_the_newest_gcc(by_gcc):
    run(by_gcc / "tests/cpp/host_tests", cwd=by_gcc, LD_LIBRARY_PATH=stack("newest").runtime)


@pytest.mark.full
def test_the_newest_frameworks(by_gcc):
    assert_tests_pass(stack("newest"), by_gcc / "python", BRIDGES)


@pytest.mark.full
def test_the_newest_clang_with_the_newest_jaxlibs_header():
    """Unoptimised, which is faster. Unlike GCC's, Clang's warnings do not depend on that."""
    # Clang warns of a deprecated call inside libstdc++ 12's stable_sort. GCC finds any such call of ours.
    flags = "-DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG -Wno-error=deprecated-declarations"
    tree = build_all("newest-clang", "clang", "clang++", flags)
    run(tree / "tests/cpp/host_tests", cwd=tree, LD_LIBRARY_PATH=stack("newest").runtime)
    assert_tests_pass(stack("newest"), tree / "python", ["tests/python/jax/test_calls.py"])
