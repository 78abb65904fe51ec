"""`--with`, which every subcommand that runs ops takes."""

import argparse


def add_with(parser: argparse.ArgumentParser, whose: str) -> None:
    parser.add_argument(
        "--with",
        dest="other_plugins",
        action="append",
        default=[],
        metavar="Y.so",
        help=f"a plugin to load first, whose ops {whose}; may be repeated",
    )
