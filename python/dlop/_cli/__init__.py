"""The `dlop` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args)`, whose docstring is its
help. A subcommand fails by raising `dlop.Error`, and imports optional packages only inside `run`.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from dlop import __version__
from dlop._errors import Error

_COMMANDS: tuple[str, ...] = ("build", "inspect", "run", "kv-cache")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="dlop", description="Build, inspect and run dlop plugins.")
    parser.add_argument("--version", action="version", version=f"dlop {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (Error, OSError) as error:
        print(f"dlop: error: {error}", file=sys.stderr)
        return 1
    return 0
