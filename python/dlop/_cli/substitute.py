"""Put a plugin's ops into an ONNX model, wherever it computes what they do."""

import argparse
import sys
from pathlib import Path

from dlop import library
from dlop._cli._other_plugins import add_with
from dlop._core.errors import ArgumentError, Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN.onnx", help="a model; never changed")
    parser.add_argument(
        "output", type=Path, metavar="OUT.onnx", help="the result; external weights go to OUT.onnx.data"
    )
    parser.add_argument(
        "--plugin",
        action="append",
        required=True,
        metavar="X.so",
        help="a plugin whose ops to put in; may be repeated",
    )
    parser.add_argument(
        "--op", action="append", default=[], metavar="NAME", help="use only this op; may be repeated"
    )
    parser.add_argument(
        "--size",
        action="append",
        default=[],
        type=_size,
        metavar="NAME=N",
        help="a dynamic size that must have this value for the model to run; may be repeated",
    )
    add_with(parser, "the model has already")


def _size(text: str) -> tuple[str, int]:
    name, _, number = text.rpartition("=")
    if not name or not number.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a name and a number, as in height=224; got {text!r}")
    return name, int(number)


def run(args: argparse.Namespace) -> None:
    try:
        from dlop.onnx import substitute_file
    except ModuleNotFoundError as error:
        raise Error(str(error)) from error

    for path in args.other_plugins:
        library.load(path)
    plugins = [library.load(path) for path in args.plugin]
    ops = [op for plugin in plugins for op in plugin]
    for name in args.op:
        if not any(name in plugin for plugin in plugins):
            known = ", ".join(op.__name__ for op in ops)
            raise ArgumentError(f"--op must name an op of the plugins, which have {known}; got {name!r}")
    chosen = [op for op in ops if op.__name__ in args.op] if args.op else plugins
    print(substitute_file(args.input, args.output, chosen, sizes=dict(args.size), progress=_progress))
    print(f"Wrote {args.output}")


def _progress(message: str) -> None:
    print(f"dlop: {message}", file=sys.stderr, flush=True)
