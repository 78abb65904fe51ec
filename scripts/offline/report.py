"""The logs of one command, which are written as it goes, and the table that it ends with."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from parallel_tests import Result, file_of

LOGS = ("machine.log", "build.log", "tests.log", "benchmarks.log", "summary.txt", "not-passed.txt")
MOST_DETAILS = 12_000  # characters for one failure
MOST_NAMED = 12  # failures under the table


@dataclass
class Row:
    part: str
    verdict: str  # "passed", "FAILED" or "NOT RUN"
    seconds: float = 0
    remark: str = ""


@dataclass
class Suite:
    """One pass over some tests. A test with no result has not run."""

    label: str
    results: dict[str, Result | None] = field(default_factory=dict)

    def rows(self) -> list[Row]:
        rows = []
        for file in sorted({file_of(test) for test in self.results}):
            results = [result for test, result in self.results.items() if file_of(test) == file]
            counts = Counter(
                "not run" if not each else "failed" if each.fault else "passed" for each in results
            )
            verdict = "FAILED" if counts["failed"] else "NOT RUN" if counts["not run"] else "passed"
            remark = ", ".join(
                f"{counts[kind]} {kind}" for kind in ("passed", "failed", "not run") if counts[kind]
            )
            seconds = sum(result.seconds for result in results if result)
            rows.append(Row(self.label + file.removeprefix("tests/python/"), verdict, seconds, remark))
        return rows


def _headline(suite: Suite, result: Result) -> str:
    return f"FAILED {suite.label}{result.test}: {result.fault.strip().partition(chr(10))[0][:200]}"


def _shortened(text: str) -> str:
    half = MOST_DETAILS // 2
    return text if len(text) <= MOST_DETAILS else f"{text[:half]}\n[...]\n{text[-half:]}"


class Report:
    def __init__(self, folder: Path, wanted: Sequence[str]) -> None:
        """`wanted` names the tests that the command is to run."""
        folder.mkdir(parents=True, exist_ok=True)
        for name in LOGS:
            (folder / name).unlink(missing_ok=True)
        self.folder, self.start = folder, time.monotonic()
        self._parts: list[Row | Suite] = []
        self._lock = threading.RLock()
        self._wanted = wanted
        self.write()

    def say(self, text: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # the logs go on
            print(f"[{time.monotonic() - self.start:3.0f} s] {text}", flush=True)

    def append(self, log: str, text: str) -> None:
        with (self.folder / log).open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)

    def add(self, part: Row | Suite) -> None:
        self._parts.append(part)
        if isinstance(part, Row):
            self.say(f"{part.part}: {part.verdict}  {part.remark}".rstrip())
        self.write()

    def note(self, headline: str, details: str) -> None:
        with self._lock:
            self.say(headline)
            self.append("tests.log", f"{headline}\n{_shortened(details.strip())}\n\n")

    def record(self, suite: Suite, result: Result) -> None:
        with self._lock:
            suite.results[result.test] = result
            if result.fault:
                self.note(_headline(suite, result), result.details)
            else:
                self.append("tests.log", f"passed {suite.label}{result.test} in {result.seconds:.2f} s\n")
            done = sum(each is not None for each in suite.results.values())
            if done % 100 == 0:
                self.say(f"{suite.label}{done} of {len(suite.results)} tests have run")
                self.write()

    def rows(self) -> list[Row]:
        return [row for part in self._parts for row in ([part] if isinstance(part, Row) else part.rows())]

    def write(self) -> str:
        """Brings summary.txt and not-passed.txt up to date, and returns the first."""
        rows = self.rows()
        suites = [part for part in self._parts if isinstance(part, Suite)]
        tests = [(suite, test, result) for suite in suites for test, result in suite.results.items()]
        failures = [_headline(suite, result) for suite, _, result in tests if result and result.fault]
        left = dict.fromkeys(test for _, test, result in tests if not result or result.fault)
        if not tests:
            left = dict.fromkeys(self._wanted)  # which may have come from this very file
        unrun = sum(result is None for _, _, result in tests)

        lines = failures[:MOST_NAMED]
        if len(failures) > MOST_NAMED:
            lines.append(f"and {len(failures) - MOST_NAMED} more, in tests.log")
        width = max(len(row.part) for row in [Row("Part", ""), *rows])
        lines += ["", f"{'Part':<{width}}  Result   Seconds"]
        lines += [f"{row.part:<{width}}  {row.verdict:<8} {row.seconds:7.0f}  {row.remark}" for row in rows]
        passed = sum(row.verdict == "passed" for row in rows)
        lines += [
            "",
            f"Tests: {len(tests) - len(failures) - unrun} passed, {len(failures)} failed, {unrun} not run",
            f"Parts: {passed} of {len(rows)} passed, in {time.monotonic() - self.start:.0f} s",
        ]
        summary = "".join(f"{line.rstrip()}\n" for line in lines)
        (self.folder / "summary.txt").write_text(summary, encoding="utf-8", errors="replace")
        (self.folder / "not-passed.txt").write_text("".join(f"{test}\n" for test in left), encoding="utf-8")
        return summary
