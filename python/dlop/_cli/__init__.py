"""The `dlop` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args)`, whose docstring is its
help. A subcommand fails by raising `dlop.Error`, and imports optional packages only inside `run`.
"""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from dlop import __version__
from dlop._core.errors import Error

_COMMANDS: tuple[str, ...] = ("new", "build", "inspect", "run", "check", "bench", "kv-cache", "substitute")


class _PrintCMakeDir(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        # Not resolved: in a source tree this file is in a linked folder, and lib/ lies beside the link.
        print(Path(__file__).absolute().parents[1] / "lib/cmake/dlop")
        parser.exit()


def make_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The command's, and each subcommand's. None takes an abbreviation, which a new option could break."""
    parser = argparse.ArgumentParser(
        prog="dlop", description="Build, inspect and run dlop plugins.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"dlop {__version__}")
    parser.add_argument(
        "--cmake-dir", action=_PrintCMakeDir, nargs=0, help="print the folder of the CMake package and exit"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser, commands.choices


def main(argv: Sequence[str] | None = None) -> int:
    parser, commands = make_parsers()
    words = sys.argv[1:] if argv is None else argv
    if words and words[0] in commands:
        # Only a parser with no subcommands lets options stand between positional arguments.
        args = commands[words[0]].parse_intermixed_args(words[1:])
    else:
        args = parser.parse_args(words)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
            args.run(args)
    except (Error, OSError) as error:
        print(f"dlop: error: {error}", file=sys.stderr)
        return 1
    return 0
