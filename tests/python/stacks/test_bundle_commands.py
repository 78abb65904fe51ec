"""The bundle's commands, on a small project whose build, tests and benchmarks go wrong in each way."""

import ast
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from toolchain import ROOT

FILES = {
    "CMakeLists.txt": """
cmake_minimum_required(VERSION 3.25)
project(small LANGUAGES NONE)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/python/dlop)
add_custom_target(cuda COMMAND test ! -e ${PROJECT_SOURCE_DIR}/unbuildable VERBATIM)
add_custom_target(runtime COMMAND cp ${PROJECT_SOURCE_DIR}/built.txt python/built.py VERBATIM)
add_custom_target(bridges)
add_custom_target(dlop_check)
""",
    "built.txt": "VALUE = 1",
    "build/bundle-id": "first",
    "python/dlop/__init__.py": "",
    "pytest.ini": "[pytest]\nmarkers = gpu",
    "scripts/offline/describe_machine.py": "import os; print('1 x A card'); exit('NO_GPU' in os.environ)",
    "tests/python/conftest.py": "def pytest_addoption(parser): parser.addoption('--full', action='count')",
    "tests/python/test_sound.py": """
import built, pytest
@pytest.mark.gpu
@pytest.mark.parametrize("n", ["a", "b c", "$(d)::e"])
def test_value(n): assert built.VALUE == 1
def test_on_the_cpu(): raise SystemError
""",
    "tests/python/test_faulty.py": """
import os, pathlib, subprocess, time, pytest
pytestmark = pytest.mark.gpu
errors = []
def test_sticky(): errors.append(os.write(2, b"a kernel asserts")); raise RuntimeError("an illegal address")
def test_after_sticky(): assert not errors
def test_crash(): os.write(2, b"last words"); os.abort()
def test_after_crash(): assert not errors
def test_hang():
    pathlib.Path("child").write_text(str(subprocess.Popen(["sleep", "100"]).pid))
    time.sleep(100)
def test_after_hang(): assert not errors
""",
    "tests/python/test_exit.py": """
import atexit, os, pytest
@pytest.mark.gpu
def test_crash_at_exit(): atexit.register(os._exit, 7)
""",
    "tests/python/test_import.py": "import a_missing_package",
    "build/gpu-test-files": "".join(
        f"tests/python/test_{n}.py\n" for n in ("exit", "faulty", "import", "sound")
    ),
    "benchmarks/bench_cuda.py": "print('a 0.9x  target <= 1  met'); raise ValueError('wrong values')",
    "benchmarks/bench_standard_ops.py": "import os, time; time.sleep(100 * ('HANG' in os.environ))",
    "benchmarks/bench_rowwise.py": "",
    "benchmarks/bench_elementwise.py": "print('b  target <= 1  met'); print('c  target <= 1  MISSED')",
    "benchmarks/bench_sequential.py": "",
    "benchmarks/bench_substitute.py": "",
    # As the real one, it tells of its findings only by its exit status.
    "bin/compute-sanitizer": """#!/bin/bash
tool=$2
echo "$@" >> sanitizer-calls
while [[ $1 == --* ]]; do shift 2; done
"$@"
[[ $tool == racecheck ]] || exit 0
echo "a race was found" && exit 99
""",
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a $bundle")
    shutil.copytree(ROOT / "scripts/offline", folder / "scripts/offline")
    for name in ("run-gpu", "run-gpu-tests", "run-gpu-bench"):
        shutil.copy(ROOT / "scripts/offline/start", folder / name)
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "bin/compute-sanitizer").chmod(0o755)
    return folder


@pytest.fixture
def command(bundle, tmp_path):
    def start(name, *words, **settings):
        path = os.pathsep.join([str(bundle / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
        return subprocess.Popen(
            [bundle / name, "--logs", "my logs", *words],
            cwd=tmp_path,
            env=os.environ | {"PATH": path, **settings},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(process):
        output = process.communicate()[0]
        table = re.findall(r"^(\S.*?)  +(passed|FAILED|NOT RUN) +\d+(?:  (.*))?$", output, re.MULTILINE)
        rows = {part: f"{verdict} {remark}".strip() for part, verdict, remark in table}
        return SimpleNamespace(status=process.returncode, output=output, rows=rows, logs=tmp_path / "my logs")

    def run(*words, **settings):
        return finish(start(*words, **settings))

    run.start, run.finish = start, finish
    return run


def is_running(bundle):
    status = Path(f"/proc/{(bundle / 'child').read_text()}/stat")
    return status.exists() and ") Z " not in status.read_text()


def test_no_failure_stops_or_spoils_another_part(bundle, command):
    (bundle / "unbuildable").touch()
    try:
        done = command("run-gpu", "--timeout", "10", "--jobs", "3")
    finally:
        (bundle / "unbuildable").unlink()
    assert done.status == 1
    assert done.rows == {
        "build": "FAILED ninja: exit status 1",
        "GPU": "passed 1 x A card",
        "test_exit.py": "FAILED 1 failed",
        "test_faulty.py": "FAILED 3 passed, 3 failed",
        "test_import.py": "FAILED 1 failed",
        "test_sound.py": "passed 3 passed",
        "benchmark cuda": "FAILED exit status 1; targets: 1 met, 0 missed",
        "benchmark standard_ops": "passed",
        "benchmark rowwise": "passed",
        "benchmark elementwise": "passed targets: 1 met, 1 missed",
        "benchmark sequential": "passed",
        "benchmark substitute": "passed",
    }, done.output
    assert done.output.endswith((done.logs / "summary.txt").read_text().rpartition("Parts")[2])
    log = (done.logs / "tests.log").read_text()
    for told in [
        "test_sticky: RuntimeError: an illegal address",
        "test_sticky a kernel asserts",
        "test_crash: its process ended: signal 6",
        "test_crash last words",
        "test_hang: its process ended: timed out after 10 s",
        "line 11 in test_hang",
        "test_crash_at_exit: it passed, but its process then ended: exit status 7",
        "test_import.py: cannot be collected: ModuleNotFoundError: No module named 'a_missing_package'",
    ]:
        assert told in log
    assert not is_running(bundle)
    left = [name.rpartition("_")[2] for name in (done.logs / "not-passed.txt").read_text().split()]
    assert sorted(left) == ["crash", "exit", "hang", "import.py", "sticky"]
    assert len(list(done.logs.iterdir())) <= 8


def test_named_tests_run_again_after_an_edit(bundle, command, tmp_path):
    name = "tests/python/test_sound.py::test_value[$(d)::e]"
    (bundle / "built.txt").write_text("VALUE = 2")
    try:
        first = command("run-gpu-tests", name)
    finally:
        (bundle / "built.txt").write_text("VALUE = 1 ")
    assert first.rows["test_sound.py"] == "FAILED 1 failed"

    (bundle / "build/cache").mkdir(exist_ok=True)
    (bundle / "build/cache/plugin").write_text("compiled")
    (bundle / "build/offline/of-the-last-bundle").touch()
    (bundle / "build/bundle-id").write_text("second")
    second = command("run-gpu-tests", "@my logs/not-passed.txt")
    assert (second.status, second.rows["test_sound.py"]) == (0, "passed 1 passed")
    assert not (bundle / "build/offline/of-the-last-bundle").exists()

    shutil.rmtree(bundle / "build/cache")
    assert command("run-gpu-bench", "sequential", "--cache", "my logs/build-cache.tar.xz").status == 0
    assert (bundle / "build/cache/plugin").read_text() == "compiled"


def test_a_sanitizers_findings_fail_the_tests_of_their_process(command):
    done = command("run-gpu-tests", "--sanitize", "tests/python/test_sound.py::test_value[a]")
    assert done.rows["memcheck: test_sound.py"] == "passed 1 passed"
    assert done.rows["racecheck: test_sound.py"] == "FAILED 1 failed"
    assert "a race was found" in (done.logs / "tests.log").read_text()


def test_a_sanitizers_report_is_logged_with_the_test_that_it_has_ended(bundle, command):
    """memcheck destroys the context at a stray access, so the test fails too."""
    name = "tests/python/test_faulty.py::test_sticky"
    done = command("run-gpu-tests", "--tool", "racecheck", "--jobs", "16", name)
    assert re.search("an illegal address.*a race was found", (done.logs / "tests.log").read_text(), re.DOTALL)
    ports = re.findall(r"--max-connections (\d+)", (bundle / "sanitizer-calls").read_text())
    assert int(ports[-1]) >= 16


def test_a_moved_bundle_builds_again(bundle, command, tmp_path):
    done = command("run-gpu-bench", "sequential")
    assert re.match(r"\[ *\d+ s\] building", done.output), "a warning came first"
    moved = shutil.copytree(bundle, tmp_path / "moved", symlinks=True)
    assert command(moved / "run-gpu-bench", "sequential").rows["build"] == "passed"


def test_a_benchmark_that_hangs_leaves_time_for_the_next(command):
    done = command("run-gpu-bench", "standard_ops", "sequential", "--minutes", "0.3", HANG="1")
    assert done.rows["benchmark standard_ops"] == "FAILED out of time"
    assert done.rows["benchmark sequential"] == "passed"


def test_a_command_that_is_ended_still_gives_its_table(bundle, command, tmp_path):
    (bundle / "child").unlink(missing_ok=True)
    process = command.start(
        "run-gpu-tests", "tests/python/test_faulty.py", "-k", "hang or after", "--jobs", "1"
    )
    while not (bundle / "child").exists() or not (bundle / "child").read_text():
        assert process.poll() is None
        time.sleep(0.05)
    assert (
        "passed tests/python/test_faulty.py::test_after_sticky"
        in (tmp_path / "my logs/tests.log").read_text()
    )
    process.send_signal(signal.SIGTERM)
    done = command.finish(process)
    assert (done.status, done.rows["test_faulty.py"]) == (1, "NOT RUN 2 passed, 2 not run")
    log = (done.logs / "tests.log").read_text()
    assert re.search(r"stopped \S+::test_hang after \d+ s: interrupted.*line 11 in test_hang", log, re.DOTALL)
    assert not is_running(bundle)


def from_parts(expression):
    command = [sys.executable, "-Bc", f"import json; from parts import *; print(json.dumps({expression}))"]
    return json.loads(subprocess.check_output(command, cwd=ROOT / "scripts/offline"))


def test_the_benchmarks_that_the_commands_name_exist():
    assert {(ROOT / f"benchmarks/bench_{name}.py").is_file() for name in from_parts("BENCHMARKS")} == {True}


def test_the_sanitizers_tests_exist_and_keep_the_allocator_that_they_need():
    needs = {}
    for name in from_parts("KERNEL_TESTS"):
        file, _, function = name.partition("::")
        found = {
            f"{file}::{node.name}": bool(re.search(r"capture\(|cuda\.graph|peak_bytes", ast.unparse(node)))
            for node in ast.parse((ROOT / file).read_text()).body
            if isinstance(node, ast.FunctionDef) and node.name.startswith(function or "test_")
        }
        assert found, name
        needs |= found
    assert from_parts(f"[not runs_uncached(test) for test in {[*needs]}]") == [*needs.values()]


def test_a_missing_package_is_not_taken_for_a_missing_gpu(tmp_path):
    """Without its site-packages, this Python has nothing but this PyTorch."""
    (tmp_path / "torch.py").write_text(
        "class cuda: is_available = device_count = lambda: 1; get_device_name = lambda: 'A card'\n"
        "class version: cuda = 13"
    )
    command = [sys.executable, "-BS", ROOT / "scripts/offline/describe_machine.py"]
    printed = subprocess.check_output(command, env={"PYTHONPATH": tmp_path}, text=True)
    assert "transformers cannot be imported" in printed
    assert printed.endswith("1 x A card, CUDA 13\n")


def test_nothing_passes_by_not_running(command):
    done = command("run-gpu", NO_GPU="1")
    assert (done.status, done.rows["tests"]) == (1, "NOT RUN it needs a GPU; --no-gpu runs what does not")
    name = "tests/python/test_sound.py::test_on_the_cpu"
    done = command("run-gpu-tests", name)
    assert (done.status, done.rows[name]) == (1, "FAILED no GPU test has this name")


def test_a_rerun_that_gets_to_no_test_keeps_its_list(command, tmp_path):
    listed = tmp_path / "my logs/not-passed.txt"
    listed.parent.mkdir()
    listed.write_text("tests/python/test_sound.py::test_value[a]\n")
    command("run-gpu-tests", f"@{listed}", NO_GPU="1")
    assert listed.read_text() == "tests/python/test_sound.py::test_value[a]\n"


def test_a_wrong_expression_is_named(command):
    done = command("run-gpu-tests", "-k", "a and", "tests/python/test_sound.py")
    assert "cannot be collected: Wrong expression passed to '-k': a and" in done.output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["run-gpu-tests", "test_sound"],
            "a test must start with a path in the bundle, such as tests/python/nn;",
        ),
        (
            ["run-gpu-tests", "tests/python/test_sound.py::test_valu[a]"],
            "'tests/python/test_sound.py' has no test named 'test_valu'",
        ),
        (["run-gpu-tests", "@/dev/null"], "'/dev/null' names nothing to run"),
        (
            ["run-gpu-bench", "gemm"],
            "must be one of cuda, standard_ops, elementwise, rowwise, sequential, substitute; got 'gemm'",
        ),
        (["run-gpu", "--minutes", "0"], "expected a number above 0; got 0"),
        (
            ["run-gpu", "--logs", "other.tar/x"],
            "--logs must be a folder that can be written; got 'other.tar/x'",
        ),
        (
            ["run-gpu", "--cache", "other.tar"],
            "it holds 'CMakeLists.txt', which is no part of a build's cache",
        ),
    ],
)
def test_refusals(bundle, command, tmp_path, words, message):
    with tarfile.open(tmp_path / "other.tar", "w") as archive:
        archive.add(bundle / "CMakeLists.txt", "CMakeLists.txt")
    done = command(*words)
    assert done.status == 2
    assert message in done.output
