"""Give a KV cache to an ONNX decoder that was exported without one."""

import argparse
import sys
from pathlib import Path

from dlop import library
from dlop._cli._other_plugins import add_with
from dlop._core.errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN.onnx", help="a decoder; never changed")
    parser.add_argument(
        "output", type=Path, metavar="OUT.onnx", help="the cached model; external weights go to OUT.onnx.data"
    )
    add_with(parser, "the model has")
    parser.add_argument("--no-verify", action="store_true", help="do not run the result beside the original")


def run(args: argparse.Namespace) -> None:
    try:
        from dlop.onnx._files.storage import ModelFile
        from dlop.onnx._kv_cache.injector import inject
        from dlop.onnx._kv_cache.verification.verifier import verify
    except ModuleNotFoundError as error:
        raise Error(str(error)) from error

    plugins = [library.load(path) for path in args.other_plugins]
    _progress(f"reading {args.input}")
    file = ModelFile(args.input)
    file.check_destination(args.output)
    _progress("injecting the cache")
    injection = inject(file.model)
    print(injection.summary, flush=True)
    for caveat in injection.caveats:
        _progress(f"warning: {caveat}")

    _progress(f"writing {args.output}")
    with file.staged(args.output) as draft:
        if not args.no_verify:
            print(*verify(injection, file, draft, plugins, _progress), sep="\n")
    print(f"Wrote {args.output}")


def _progress(message: str) -> None:
    print(f"dlop: {message}", file=sys.stderr, flush=True)
