"""Compile a C, C++ or CUDA file, or those in a folder, to a plugin."""

import argparse
from pathlib import Path

from dlop._build import compiler
from dlop._build.files import move_into_place, scratch_beside
from dlop._core.errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SRC", help="a source file, or a folder of them")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="X.so", help="the plugin to write"
    )


def run(args: argparse.Namespace) -> None:
    sources = compiler.find_sources(args.source)
    if args.output.exists() and any(args.output.samefile(source.path) for source in sources):
        raise Error(f"cannot write '{args.output}': it is one of the sources")
    with scratch_beside(args.output) as scratch:
        move_into_place(compiler.build(sources, scratch), args.output)
