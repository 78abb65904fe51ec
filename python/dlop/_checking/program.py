"""The program behind `dlop check`, `dlop bench` and `dlop.testing.check`."""

import contextlib
import signal
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from dlop._checking.channel import Channel
from dlop._checking.reference import Functions, serve
from dlop._core.errors import Error

# Not resolved: in a source tree this file is in a linked folder, and the program lies beside the link.
PROGRAM = Path(__file__).absolute().parents[1] / "lib" / "dlop-check"


def run_program(
    plugin: str,
    ops: Sequence[str],
    options: Sequence[str],
    reference: Functions | None,
    output: IO[bytes] | None = None,
) -> int:
    """Gives its exit status. All that it prints goes to `output`, if there is one."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        link = [] if reference is None else [f"--reference-link={theirs.fileno()}:{','.join(reference)}"]
        # The program starts each command that replays a finding with its own name.
        command = ["dlop check", *options, *link, "--", plugin, *ops]
        files = [] if reference is None else [theirs.fileno()]
        with subprocess.Popen(
            command, executable=PROGRAM, pass_fds=files, stdout=output, stderr=output
        ) as program:
            theirs.close()
            try:
                with contextlib.suppress(ConnectionError), ours.makefile("rwb") as file:
                    serve(reference or {}, Channel(file))
                status = program.wait()
            finally:
                program.terminate()
    if status < 0:
        raise Error(f"'{plugin}' died of a signal: {signal.strsignal(-status)}")
    return status
