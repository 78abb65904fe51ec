"""Child processes that end when they are told to, with all that they started."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

Command = Sequence[str | Path]
Process = subprocess.Popen[bytes]

interrupted = threading.Event()
"""Once set, every deadline has passed."""


def is_past(deadline: float) -> bool:
    return interrupted.is_set() or time.monotonic() >= deadline


def why_stopped() -> str:
    return "interrupted" if interrupted.is_set() else "out of time"


def has_ended(process: Process, seconds: float = 0.1) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def describe_status(status: int) -> str:
    return f"exit status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"


@contextlib.contextmanager
def started(command: Command, output: Path, cwd: Path, environment: Mapping[str, str]) -> Iterator[Process]:
    """All that the command prints is appended to `output`. Nothing of it is left running afterwards."""
    with output.open("ab") as file:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            process_group=0,
        )
    try:
        yield process
    finally:
        # Python says where each thread was on SIGABRT, and ninja ends its compilers on SIGTERM.
        first = signal.SIGTERM if Path(command[0]).name == "ninja" else signal.SIGABRT
        for number in (first, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            has_ended(process, 3)


def run(command: Command, output: Path, cwd: Path, environment: Mapping[str, str], deadline: float) -> str:
    """What went wrong, or nothing."""
    try:
        with started(command, output, cwd, environment) as process:
            while not has_ended(process):
                if is_past(deadline):
                    return why_stopped()
    except OSError as error:
        return f"cannot run {command[0]}: {error.strerror}"
    return describe_status(process.returncode) if process.returncode else ""
