"""What `dlop check` and `dlop bench` share: their common arguments, and how those reach the program."""

import argparse
from collections.abc import Sequence

from dlop._checking.program import run_program
from dlop._checking.reference import read_file
from dlop._cli._other_plugins import add_with


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plugin", metavar="X.so", help="the plugin")
    parser.add_argument("ops", nargs="*", metavar="OP", help="the ops; all by default")
    parser.add_argument(
        "--call", metavar="CALL", help="shapes and attributes, such as 'x: f32[8, 64], k = 2' or 'N = 512'"
    )
    parser.add_argument("--reference", metavar="FILE.py", help="NumPy functions, named after the ops")
    parser.add_argument("--seed", metavar="N", help="picks other shapes and values")
    add_with(parser, "these call")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run_with(args: argparse.Namespace, options: Sequence[str], *flags: str) -> None:
    """Run the program with the shared arguments and the named `options`, and exit as it does if it fails."""
    values = [(name, getattr(args, name)) for name in ("call", "reference", "seed", *options)]
    values += [("with", path) for path in args.other_plugins]
    words = [*flags, *["--json"] * args.json]
    words += [f"--{name}={value}" for name, value in values if value is not None]
    reference = None if args.reference is None else read_file(args.reference)
    if status := run_program(args.plugin, args.ops, words, reference):
        raise SystemExit(status)
