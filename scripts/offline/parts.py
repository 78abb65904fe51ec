"""The parts of a command: the build, the tests and the benchmarks. Each adds its rows to the report."""

import functools
import re
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import building
import processes
from building import BUILD, ENVIRONMENT, ROOT
from parallel_tests import Batch, Runner, file_of
from report import Report, Row, Suite


class Benchmark(NamedTuple):
    seconds: float  # that are set aside for it
    on_a_gpu: Sequence[str] = ()  # its arguments
    without: Sequence[str] = ()  # those that run most of the same code on the CPU


BENCHMARKS = {
    "cuda": Benchmark(40),
    "standard_ops": Benchmark(20),
    "elementwise": Benchmark(45, ["gpu"], ["relu3"]),
    "rowwise": Benchmark(30, ["gpu"], ["copy"]),
    "sequential": Benchmark(125, ["gpu"]),
    "substitute": Benchmark(60, ["gpu", "--no-compile"], ["search", "--layers=2"]),
}

# What each of compute-sanitizer's tools checks if no test is named. Only the standard ops and row
# functions share memory in a block.
ROW_OPS = ("tests/python/rowwise/test_llm.py", "tests/python/rowwise/test_random_programs.py")
STANDARD_OPS = tuple(f"tests/python/ops/test_{kind}_ops.py" for kind in ("element", "norm", "fp8"))
KERNEL_TESTS = (
    *STANDARD_OPS,
    "tests/python/elementwise/test_devices.py",
    "tests/python/examples/test_adamw.py",
    "tests/python/examples/test_dropout.py",
    "tests/python/examples/test_sparse.py",
    "tests/python/helpers/test_elements.py",
    "tests/python/helpers/test_gemm.py",
    "tests/python/rowwise/test_linear_cross_entropy.py::test_it_matches_pytorch",
    *ROW_OPS,
)
SANITIZERS = {
    "memcheck": KERNEL_TESTS,
    "racecheck": (*STANDARD_OPS, *ROW_OPS),
    "synccheck": (*STANDARD_OPS, *ROW_OPS),
    "initcheck": KERNEL_TESTS,
}


def _verdict(fault: str) -> str:
    return "FAILED" if fault else "passed"


def _last_lines(log: Path, count: int) -> str:
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    return "\n".join(line[:300] for line in lines[-count:])


def prepare(report: Report, options: Namespace, deadline: float) -> bool:
    """Builds, and looks at the machine meanwhile. Returns whether there is a device to run on."""
    log = report.folder / "machine.log"

    def describe() -> str:
        for command in (["nvidia-smi"], ["c++", "--version"], ["nvcc", "--version"]):
            if fault := processes.run(command, log, ROOT, ENVIRONMENT, min(deadline, time.monotonic() + 30)):
                report.append(log.name, f"{command[0]}: {fault}\n")
        script = Path(__file__).with_name("describe_machine.py")
        return processes.run([sys.executable, "-P", script], log, ROOT, ENVIRONMENT, deadline)

    report.say(f"building; the logs are in {report.folder}")
    with ThreadPoolExecutor() as pool:
        described = pool.submit(describe)
        start = time.monotonic()
        fault = building.build(options.no_gpu, report.folder / "build.log", deadline)
        if fault:
            text = (report.folder / "build.log").read_text(encoding="utf-8", errors="replace")
            errors = re.findall(
                r"^(?:FAILED: .*|.*\berror\b.*:.*|CMake Error.*(?:\n .*)*)", text, re.MULTILINE
            )
            report.say("\n".join(["from build.log:", *(error[:600] for error in errors[:20])]))
        report.add(Row("build", _verdict(fault), time.monotonic() - start, fault))
    if not options.no_gpu:
        report.add(Row("GPU", _verdict(described.result()), remark=_last_lines(log, 1)))
    return options.no_gpu or not described.result()


def _is_named(test: str, name: str) -> bool:
    return test == name or test.startswith((f"{name}/", f"{name}::", f"{name}["))


def _files_for(names: Sequence[str]) -> list[str]:
    """A folder stands for its files that have GPU tests, since others may import what the machine lacks."""
    listed = (BUILD / "gpu-test-files").read_text(encoding="utf-8").splitlines()
    in_folders = [file for file in listed if any(_is_named(file, name) for name in names)]
    return sorted({*in_folders, *(file_of(name) for name in names if (ROOT / file_of(name)).is_file())})


def runs_uncached(test: str) -> bool:
    """PyTorch's caching allocator hides the ends of its blocks from the sanitizer. But a graph needs it."""
    return any(_is_named(test, name) for name in KERNEL_TESTS) and "graph" not in test


def _batches(tests: Sequence[str], tool: str | None, jobs: int) -> list[Batch]:
    if tool is None:
        return [Batch(list(group)) for _, group in groupby(tests, file_of)]
    wrapper = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "99", "--report-api-errors", "no"]
    # Python takes longer to reach CUDA than the sanitizer would wait, and some tests use it only in a child.
    wrapper += ["--launch-timeout", "0", "--require-cuda-init", "no"]
    wrapper += ["--target-processes", "application-only"]
    # By default it has ten ports to reach its processes on, which is fewer than run at once.
    wrapper += ["--max-connections", str(10 + 2 * jobs)]
    groups: dict[tuple[str, bool], list[str]] = {}
    for test in tests:
        groups.setdefault((file_of(test), runs_uncached(test)), []).append(test)
    always, no_cache = ("DLOP_SANITIZING", "1"), ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    return [
        Batch(group, wrapper, (always, no_cache) if is_uncached else (always,))
        for (_, is_uncached), group in groups.items()
    ]


def test(report: Report, options: Namespace, tool: str | None, deadline: float) -> None:
    names = options.names or (SANITIZERS[tool] if tool else ["tests/python"])
    suite = Suite(f"{tool}: " if tool else "")
    report.add(suite)
    marked = "gpu" if not options.no_gpu else "not gpu" if options.names else "rehearsal"
    runner = Runner(
        ROOT,
        # With DLOP_REQUIRE_GPU a test that skips has failed. There is a process for each core already.
        ENVIRONMENT
        | {"DLOP_REQUIRE_GPU": "1", "OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        ["--full", "-m", marked, "-k", options.k],
        options.jobs,
        options.timeout,
        deadline,
        functools.partial(report.record, suite),
        report.note,
    )
    found = runner.collect(_files_for(names))
    tests = [test for test in found if any(_is_named(test, name) for name in names)]
    for name in names:
        if file_of(name) not in suite.results and not any(_is_named(test, name) for test in tests):
            kind = "test that needs no GPU" if options.no_gpu else "GPU test"
            matching = f" and matches -k {options.k!r}" if options.k else ""
            if options.names or not (tests or suite.results):
                report.add(Row(name, "FAILED", remark=f"no {kind} has this name{matching}"))
    suite.results |= dict.fromkeys(tests)
    report.say(f"{suite.label}running {len(tests)} tests, in {options.jobs} processes at a time")
    runner.run(_batches(tests, tool, options.jobs))
    report.write()


def benchmark(report: Report, options: Namespace, names: Sequence[str], deadline: float) -> None:
    log = report.folder / "benchmarks.log"
    environment = ENVIRONMENT if options.no_gpu else ENVIRONMENT | {"DLOP_REQUIRE_GPU": "1"}
    for position, name in enumerate(names):
        start, part = time.monotonic(), f"benchmark {name}"
        if processes.is_past(deadline):
            report.add(Row(part, "NOT RUN", remark=processes.why_stopped()))
            continue
        # One that hangs leaves the later ones their time, or if time is short their share of it.
        needs = [BENCHMARKS[each].seconds for each in names[position:]]
        seconds = max(deadline - start - sum(needs[1:]), (deadline - start) * needs[0] / sum(needs))
        report.append(log.name, f"== {name}\n")
        before = log.stat().st_size
        arguments = BENCHMARKS[name].without if options.no_gpu else BENCHMARKS[name].on_a_gpu
        command = [sys.executable, f"benchmarks/bench_{name}.py", *arguments]
        fault = processes.run(command, log, ROOT, environment, start + seconds)
        printed = log.read_bytes()[before:].decode(errors="replace")
        report.say(f"{part} printed:\n{printed[-4000:].rstrip()}")
        met, missed = (
            len(re.findall(rf" {word}(?:;|$)", printed, re.MULTILINE)) for word in ("met", "MISSED")
        )
        remarks = [fault, f"targets: {met} met, {missed} missed" if met or missed else ""]
        report.add(Row(part, _verdict(fault), time.monotonic() - start, "; ".join(filter(None, remarks))))
