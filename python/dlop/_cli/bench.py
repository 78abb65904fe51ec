"""Time a plugin's ops, and give their bandwidth. This runs the plugin's code."""

import argparse

from dlop._cli._checker import add_shared_arguments, run_with


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    parser.add_argument("--device", metavar="NAME", help="cpu, the default, or cuda")
    parser.add_argument("--threads", metavar="N", help="at most this many; by default, OpenMP's setting")


def run(args: argparse.Namespace) -> None:
    run_with(args, ("device", "threads"), "--bench")
