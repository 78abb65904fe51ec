"""Runs pytest's tests in many processes at once, so that no test's failure can fail or delay another.

A process runs a few tests of one file. It is replaced after a failure, since a CUDA error can spoil all later
work in it, and ended if a test takes too long.
"""

import json
import math
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import processes
from processes import has_ended, is_past, why_stopped

MOST_IN_A_PROCESS = 40
WORKER = Path(__file__).with_name("worker.py")


@dataclass(frozen=True)
class Result:
    test: str  # or a file that cannot be collected
    fault: str = ""  # empty if it passed
    details: str = ""
    seconds: float = 0


@dataclass(frozen=True)
class Batch:
    """Tests of one file, and what their process runs under."""

    tests: Sequence[str]
    wrapper: Sequence[str] = ()
    settings: tuple[tuple[str, str], ...] = ()


def file_of(test: str) -> str:
    return test.partition("::")[0]


def split(batch: Batch) -> list[Batch]:
    """Even a short file is split, since its tests tend to be the long ones."""
    size = min(MOST_IN_A_PROCESS, max(2, math.ceil(len(batch.tests) / 3)))
    starts = range(0, len(batch.tests), size)
    return [Batch(batch.tests[start : start + size], batch.wrapper, batch.settings) for start in starts]


def _cause(ended: Mapping[str, Any]) -> str:
    """The last error that pytest showed, or else how the process ended."""
    errors = re.findall(r"^(?:E +(?=\w+: )|ERROR: (?=Wrong expression))(.*)", ended["output"], re.MULTILINE)
    return str([ended["how"], *errors][-1])


def _printed_by(test: str, output: str) -> str:
    """pytest prints a test's name as it starts."""
    return output[output.find(f"\n{test} ") + 1 :]


@dataclass(frozen=True)
class Runner:
    root: Path
    environment: Mapping[str, str]
    options: Sequence[str]  # pytest's
    jobs: int
    timeout: float  # for a test, and for a process to start or to end
    deadline: float
    record: Callable[[Result], None]  # on any thread; a later result for a test replaces an earlier one
    note: Callable[[str, str], None]  # a headline and details, of a test that the deadline has stopped

    def collect(self, files: Iterable[str]) -> list[str]:
        with ThreadPoolExecutor(self.jobs) as pool:
            return [test for tests in pool.map(self._collect, files) for test in tests]

    def run(self, batches: Iterable[Batch]) -> None:
        """A test that the deadline leaves unfinished gets no result."""
        parts = sorted((part for batch in batches for part in split(batch)), key=lambda part: len(part.tests))
        with ThreadPoolExecutor(self.jobs) as pool:
            running = {pool.submit(self._run, part) for part in parts}
            while running:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                running |= {pool.submit(self._run, part) for each in done for part in split(each.result())}

    def _collect(self, file: str) -> list[str]:
        tests = None
        for event in self._events(Batch([]), "--collect-only", file):
            if event["kind"] == "collected":
                tests = event["tests"]
            elif tests is None:
                self.record(Result(file, f"cannot be collected: {_cause(event)}", event["output"]))
        return tests or []

    def _run(self, batch: Batch) -> Batch:
        """Returns the tests that are left for another process."""
        left, passed, current, since = list(batch.tests), [], None, 0.0
        failure = None
        for event in self._events(batch, file_of(batch.tests[0])):
            if event["kind"] == "started":
                current, since = event["test"], time.monotonic()
            elif event["kind"] == "finished":
                result, current = (
                    Result(event["test"], event["fault"], event["details"], event["seconds"]),
                    None,
                )
                left.remove(result.test)
                if result.fault:
                    failure = result  # its process ends now, and a wrapper may have more to say by then
                else:
                    self.record(result)
                    passed.append(result.test)
        how, output, seconds = event["how"], event["output"], time.monotonic() - since

        if failure:
            self.record(replace(failure, details=f"{failure.details}\n{_printed_by(failure.test, output)}"))
        if event["cut_short"]:
            if current:
                self.note(f"stopped {current} after {seconds:.0f} s: {how}", _printed_by(current, output))
            return replace(batch, tests=[])
        if current:
            self.record(Result(current, f"its process ended: {how}", _printed_by(current, output), seconds))
            left.remove(current)
        elif len(left) == len(batch.tests):
            self._fail_all(left, f"its process did not get to it: {_cause(event)}", output)
            left.clear()
        # A crash that follows a failure is no news, but a wrapper's findings may be of any test.
        if event["status"] != 0 and (batch.wrapper or not (failure or current)):
            self._fail_all(passed, f"it passed, but its process then ended: {how}", output)
        return replace(batch, tests=left)

    def _fail_all(self, tests: Sequence[str], fault: str, output: str) -> None:
        for test in tests:
            self.record(Result(test, fault, output if test == tests[-1] else ""))

    def _events(self, batch: Batch, *arguments: str) -> Iterator[dict[str, Any]]:
        """The worker's events as they come, and then one of the kind "ended"."""
        if is_past(self.deadline):
            yield {"kind": "ended", "cut_short": True, "how": why_stopped(), "output": ""}
            return
        with tempfile.TemporaryDirectory(prefix="dlop-tests-") as name:
            folder = Path(name)
            if batch.tests:
                (folder / "wanted.json").write_text(json.dumps(list(batch.tests)), encoding="utf-8")
            command = [*batch.wrapper, sys.executable, "-P", str(WORKER), name, *self.options, *arguments]
            environment = {**self.environment, **dict(batch.settings)}
            with (
                (folder / "events").open("a+", encoding="utf-8") as events,
                processes.started(command, folder / "output", self.root, environment) as process,
            ):
                pending, heard, ended = "", time.monotonic(), False
                while not (ended or is_past(min(self.deadline, heard + self.timeout))):
                    ended = has_ended(process)
                    *lines, pending = (pending + events.read()).split("\n")
                    for line in lines:
                        heard = time.monotonic()
                        yield json.loads(line)
            cut_short = not ended and is_past(self.deadline)
            silence = why_stopped() if cut_short else f"timed out after {self.timeout:g} s"
            yield {
                "kind": "ended",
                "cut_short": cut_short,
                "status": process.returncode,
                "how": processes.describe_status(process.returncode) if ended else silence,
                "output": (folder / "output").read_text(encoding="utf-8", errors="replace"),
            }
