"""One process of tests: `worker.py FOLDER PYTEST_OPTION...`.

It runs the tests that FOLDER/wanted.json lists, if there is that file, and stops at the first failure. It
adds a line of JSON to FOLDER/events for each thing that happens, and lets tests print straight to its own
output, so a crash or a hang loses nothing.
"""

import json
import sys
from pathlib import Path

import pytest


class Reporter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reports: list[pytest.TestReport] = []

    def tell(self, **event: object) -> None:
        with (self.folder / "events").open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if (path := self.folder / "wanted.json").exists():
            wanted = set(json.loads(path.read_bytes()))
            items[:] = [item for item in items if item.nodeid in wanted]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        if not session.testsfailed:
            session.config.option.no_summary = True  # the events have each test's failure
            self.tell(kind="collected", tests=[item.nodeid for item in session.items])

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.reports.clear()
        self.tell(kind="started", test=nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        faults = [report for report in self.reports if not report.passed]
        crash = getattr(faults[0].longrepr, "reprcrash", None) if faults else None
        self.tell(
            kind="finished",
            test=nodeid,
            seconds=sum(report.duration for report in self.reports),
            fault=(crash.message if crash else faults[0].longreprtext or faults[0].outcome) if faults else "",
            details="\n".join(report.longreprtext for report in faults),
        )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    options = ["--exitfirst", "--verbose", "--capture=no", "--tb=short"]
    options += ["-p", "no:cacheprovider", f"--basetemp={folder}/tmp"]
    # The exit status is left to tell of what pytest cannot see: a sanitizer's findings, or a crash at exit.
    pytest.main([*options, *sys.argv[2:]], plugins=[Reporter(folder)])
