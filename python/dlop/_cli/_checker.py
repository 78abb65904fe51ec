"""What `dlop check` and `dlop bench` share: their common arguments, and the program that does their work."""

import argparse
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from dlop._cli._other_plugins import add_with
from dlop._core.errors import Error

# Not resolved: in a source tree this file is in a linked folder, and the program lies beside the link.
PROGRAM = Path(__file__).absolute().parents[1] / "lib" / "dlop-check"


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plugin", metavar="X.so", help="the plugin")
    parser.add_argument("ops", nargs="*", metavar="OP", help="the ops; all by default")
    parser.add_argument(
        "--call", metavar="CALL", help="shapes and attributes, such as 'x: f32[8, 64], k = 2' or 'N = 512'"
    )
    parser.add_argument("--seed", metavar="N", help="picks other shapes and values")
    add_with(parser, "these call")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run_program(args: argparse.Namespace, options: Sequence[str], *flags: str) -> None:
    """Run it with the shared arguments and the named `options`, and exit as it does if it fails."""
    values = [(name, getattr(args, name)) for name in ("call", "seed", *options)]
    values += [("with", path) for path in args.other_plugins]
    words = [*flags, *["--json"] * args.json]
    words += [f"--{name}={value}" for name, value in values if value is not None]
    # The program starts each command that replays a finding with its own name.
    command = ["dlop check", *words, "--", args.plugin, *args.ops]
    status = subprocess.run(command, executable=PROGRAM, check=False).returncode
    if status < 0:
        raise Error(f"'{args.plugin}' died of a signal: {signal.strsignal(-status)}")
    if status > 0:
        raise SystemExit(status)
