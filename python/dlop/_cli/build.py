"""Compile a C, C++ or CUDA file, or those in a folder, to a plugin."""

import argparse
from pathlib import Path
from typing import Any

from dlop._build import compiler
from dlop._build.files import move_into_place, scratch_beside
from dlop._build.options import Options
from dlop._core.errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SRC", help="a source file, or a folder of them")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="X.so", help="the plugin to write"
    )
    parser.add_argument(
        "--debug", action="store_true", help="add symbols, and check the indices of typed views"
    )
    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("-I", "--include", metavar="DIR", help="a folder of headers", **repeated)
    parser.add_argument(
        "-l", "--library", metavar="LIB", help="a library to link: its name or its file", **repeated
    )
    parser.add_argument(
        "--flag", metavar="FLAG", help="for the compiler and the linker: --flag=-DN=4", **repeated
    )


def run(args: argparse.Namespace) -> None:
    sources = compiler.find_sources(args.source, Options(args.debug, args.flag, args.include, args.library))
    if args.output.exists() and any(args.output.samefile(source.path) for source in sources):
        raise Error(f"cannot write '{args.output}': it is one of the sources")
    with scratch_beside(args.output) as scratch:
        move_into_place(compiler.build(sources, scratch), args.output)
