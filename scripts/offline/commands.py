"""The commands of an unpacked bundle: `commands.py NAME OPTION...`. docs/gpu-tests.md has more."""

import argparse
import math
import os
import re
import resource
import shutil
import signal
import sys
import tarfile
import time
from pathlib import Path

import building
import parts
import processes
from building import ROOT
from parallel_tests import file_of
from report import Report, Row

COMMANDS = {
    "run-gpu": "Build dlop, run all its GPU tests, and then run the GPU benchmarks one at a time.",
    "run-gpu-tests": "Build dlop, and run the named GPU tests, or all of them.",
    "run-gpu-bench": "Build dlop, and run the named GPU benchmarks, or all of them.",
}
CACHE = "build-cache.tar.xz"
SECONDS_TO_FINISH = 25  # for ending processes and saving the cache


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0; got {text}")
    return float(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more; got {text}")
    return int(text)


def parser_for(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(command, description=COMMANDS[command], fromfile_prefix_chars="@")
    parser.set_defaults(sanitize=False, tool=None, k="")
    add = parser.add_argument
    add("--logs", type=Path, default=ROOT / "build/logs", metavar="DIR", help="by default, its build/logs")
    add("--cache", type=Path, metavar="FILE", help=f"the {CACHE} of an earlier run, which saves compiling")
    add("--minutes", type=positive, default=9, help="end within this time, with what is done (default: 9)")
    add(
        "--no-gpu",
        action="store_true",
        help="rehearse, on the simulated device and the CPU",
    )
    if command == "run-gpu":
        parser.set_defaults(names=[])
    if command != "run-gpu-bench":
        add("--jobs", type=count, default=min(len(os.sched_getaffinity(0)), 16), help="processes at a time")
        add("--timeout", type=positive, default=120, metavar="SECONDS", help="for each test (default: 120)")
    if command == "run-gpu-tests":
        add(
            "names",
            nargs="*",
            metavar="TEST",
            help="a folder, a file, FILE::TEST, or @FILE with one on each line",
        )
        add("-k", default="", metavar="EXPRESSION", help="only the tests that match, as in pytest")
        add(
            "--sanitize",
            action="store_true",
            help="under compute-sanitizer; with no TEST, the kernels' tests",
        )
        add("--tool", action="append", choices=parts.SANITIZERS, help="default: memcheck and racecheck")
    if command == "run-gpu-bench":
        add("names", nargs="*", metavar="NAME", help=", ".join(parts.BENCHMARKS))
    return parser


def checked_options(command: str, words: list[str]) -> argparse.Namespace:
    """Refuses what it can before the build has taken any time."""
    parser = parser_for(command)
    options = parser.parse_intermixed_args(words)
    options.names = list(dict.fromkeys(filter(None, options.names)))
    if not options.names and (lists := [word for word in words if word.startswith("@")]):
        parser.error(f"'{lists[0][1:]}' names nothing to run")
    for position, name in enumerate(options.names):
        if command == "run-gpu-bench":
            if name not in parts.BENCHMARKS:
                parser.error(f"a benchmark must be one of {', '.join(parts.BENCHMARKS)}; got '{name}'")
            continue
        file = file_of(name)
        found = [path.resolve() for path in (ROOT / file, Path(file)) if path.exists()]
        if not found or not found[0].is_relative_to(ROOT / "tests"):
            parser.error(
                f"a test must start with a path in the bundle, such as tests/python/nn; got '{name}'"
            )
        # Its parameters are known only once it can be imported.
        function = name.partition("::")[2].partition("[")[0].rpartition("::")[2]
        if function and not (
            found[0].is_file() and function in re.findall(r"\w+", found[0].read_text("utf-8"))
        ):
            parser.error(f"'{file}' has no test named '{function}'")
        options.names[position] = f"{found[0].relative_to(ROOT)}{name[len(file) :]}"
    options.sanitize |= bool(options.tool)
    if options.sanitize and not shutil.which("compute-sanitizer"):
        parser.error("--sanitize needs compute-sanitizer, which is not on the PATH")
    if options.cache:
        try:
            building.restore_caches(options.cache)
        except (OSError, EOFError, tarfile.TarError) as error:
            parser.error(f"--cache must be the {CACHE} of an earlier run; got '{options.cache}': {error}")
    try:
        options.report = Report(options.logs.absolute(), options.names if command == "run-gpu-tests" else [])
    except OSError as error:
        parser.error(f"--logs must be a folder that can be written; got '{options.logs}': {error.strerror}")
    return options


def main(command: str, words: list[str]) -> int:
    start = time.monotonic()
    options = checked_options(command, words)
    report = options.report
    deadline = start + max(options.minutes * 60 - SECONDS_TO_FINISH, options.minutes * 30)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: processes.interrupted.set())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the core of a process that uses a GPU takes minutes

    tools = (options.tool or ["memcheck", "racecheck"]) if options.sanitize else [None]
    benchmarks = list(parts.BENCHMARKS)
    if command == "run-gpu-bench":
        tools, benchmarks = [], options.names or benchmarks
    elif command == "run-gpu-tests":
        benchmarks = []

    if parts.prepare(report, options, deadline):
        # The tests leave the benchmarks their time, and at most half of what there is.
        left = deadline - time.monotonic()
        end_of_tests = deadline - min(sum(parts.BENCHMARKS[name].seconds for name in benchmarks), left / 2)
        for position, tool in enumerate(tools):
            now = time.monotonic()
            parts.test(report, options, tool, now + (end_of_tests - now) / (len(tools) - position))
        parts.benchmark(report, options, benchmarks, deadline)
    else:
        for part in ["tests"] * bool(tools) + [f"benchmark {name}" for name in benchmarks]:
            report.add(Row(part, "NOT RUN", remark="it needs a GPU; --no-gpu runs what does not"))
    report.say(f"done\n{report.write()}".rstrip())
    building.save_caches(report.folder / CACHE)
    return 0 if all(row.verdict == "passed" for row in report.rows()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
