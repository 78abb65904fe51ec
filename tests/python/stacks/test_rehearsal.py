"""A visit to a GPU machine as far as it goes without the GPU: its software, the bundle, and no checkout."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from installs.outside import PATH, run
from stacks.other_stacks import stack
from toolchain import ROOT, needs_toolkit

pytestmark = [pytest.mark.full, needs_toolkit]

# This machine may have few cores.
PATIENCE = ["--no-gpu", "--minutes", "120", "--timeout", "900"]


def unpack(archive, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    run("tar", "-xf", archive, "-C", folder, cwd=folder)


@pytest.fixture(scope="module")
def there(tmp_path_factory):
    """Runs a command in a folder that has the bundle, unpacked in dlop/."""
    machine, folder = stack("gpu-machine"), tmp_path_factory.mktemp("visit")
    subprocess.run([ROOT / "scripts/bundle", folder / "dlop.tar.xz"], check=True)
    unpack(folder / "dlop.tar.xz", folder / "dlop")
    toolkit = Path(shutil.which("nvcc")).resolve().parents[1]
    hidden = ["unshare", "--map-root-user", "--mount", ROOT / "tests/support/stacks/hide"]
    hidden += [folder / "hidden", ROOT, machine.folder, toolkit]
    programs = machine.python.parent, machine.tools, PATH, machine.packages / "nvidia/cu13/bin"
    settings = {"PATH": os.pathsep.join(map(str, programs)), "LD_LIBRARY_PATH": machine.runtime}

    def command(*words):
        return run(*hidden, *words, cwd=folder, **settings)

    command.folder = folder
    yield command
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def first_run(there):
    """Whatever its status, since the other commands can follow a run in which a test failed."""
    return there("sh", "-c", '"$@" || true', "sh", "dlop/run-gpu", *PATIENCE, "--logs", "first")


def test_the_bundle_names_nothing_of_the_checkout(there):
    assert there("ls", "-A", ROOT, ROOT / "build") == f"{ROOT}:\nbuild\n\n{ROOT}/build:\nstacks\n"
    assert os.fsencode(ROOT) not in subprocess.check_output(["xz", "-dc", there.folder / "dlop.tar.xz"])


def test_one_command_builds_tests_and_times(there, first_run):
    assert re.search(r"^Parts: (\d+) of \1 passed", first_run, re.MULTILINE), first_run
    assert int(re.search(r"^Tests: (\d+) passed, 0 failed, 0 not run$", first_run, re.MULTILINE)[1]) > 900
    assert len(re.findall(r"^benchmark \w+ +passed", first_run, re.MULTILINE)) == 6
    assert "CXX compiler identification is GNU 13." in (there.folder / "first/build.log").read_text()
    settings = (there.folder / "dlop/build/offline/CMakeCache.txt").read_text()
    assert re.search(
        r"^CUDNN_LIBRARY:.*/site-packages/nvidia/cudnn/lib/libcudnn\.so\.9$", settings, re.MULTILINE
    )


def test_nothing_needs_a_glibc_after_2_28(there, first_run):
    built = [*(there.folder / "dlop/build/offline/python/dlop").rglob("*.so*")]
    assert len(built) > 10
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", run("objdump", "-p", *built, cwd=ROOT)))) <= 28


def test_the_bridges_serve_that_machines_frameworks(there, first_run):
    files = (
        "jax/test_calls.py",
        "torch/test_direct_calls.py",
        "torch/test_gradients.py",
    )
    there("dlop/run-gpu-tests", *PATIENCE, *(f"tests/python/{file}" for file in files))


def test_the_sanitizer_takes_its_options(there, first_run):
    """With no driver it gets as far as starting the test's process, and ends with status 0 all the same."""
    name = "tests/python/host/test_streams.py::test_layouts"
    command = "dlop/run-gpu-tests", *PATIENCE, "--sanitize", "--logs", "second", name
    printed = there("sh", "-c", '"$@"; echo "status $?"', "sh", *command)
    if not printed.endswith("status 0\n"):
        log = (there.folder / "second/tests.log").read_text()
        assert log.count("Target application terminated before first instrumented API call") == 2
    assert re.search(r"^Tests: (2 passed, 0|0 passed, 2) failed, 0 not run$", printed, re.MULTILINE)


def test_on_a_new_machine_only_an_edit_is_compiled(there, first_run):
    unpack(there.folder / "dlop.tar.xz", there.folder / "dlop")
    source = there.folder / "dlop/src/host/device.cpp"
    source.write_text(source.read_text().replace("there is no device type", "dlop has no device type"))
    cache = there.folder / "first/build-cache.tar.xz"
    name = "tests/python/host/test_streams.py::test_layouts"
    there(
        "env",
        "CCACHE_STATSLOG=" + str(there.folder / "counts"),
        "dlop/run-gpu-tests",
        *PATIENCE,
        "--cache",
        cache,
        name,
    )
    counts = (there.folder / "counts").read_text().split()
    assert counts.count("local_storage_hit") > 200
    assert (
        b"dlop has no device type"
        in (there.folder / "dlop/build/offline/python/dlop/lib/libdlop.so").read_bytes()
    )
    # CMake's own trials are in folders of random names.
    compiled = re.findall(r"^# (.*)\ncache_miss$", (there.folder / "counts").read_text(), re.MULTILINE)
    assert [Path(file).name for file in compiled if "CMake" not in file] == ["device.cpp"]
    assert cache.stat().st_size < 16 << 20
