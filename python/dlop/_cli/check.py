"""Find the bugs in a plugin's ops, on inputs made from their signatures. This runs the plugin's code."""

import argparse

from dlop._cli._checker import add_shared_arguments, run_with


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    parser.add_argument(
        "--device",
        metavar="NAME",
        help="cuda to insist on a GPU, or cpu to use none; by default, any there is",
    )
    parser.add_argument("--timeout", metavar="SECONDS", help="how long one call may take; 10 by default")
    parser.add_argument(
        "--manylinux", metavar="POLICY", help="the oldest Linux to load on, such as 2_28; 2_35 by default"
    )
    effort = parser.add_mutually_exclusive_group()
    effort.add_argument("--quick", action="store_true", help="leave out most large calls and extreme values")
    effort.add_argument("--thorough", action="store_true", help="add all that a usual check leaves out")


def run(args: argparse.Namespace) -> None:
    run_with(
        args, ("device", "timeout", "manylinux"), *["--quick"] * args.quick, *["--thorough"] * args.thorough
    )
