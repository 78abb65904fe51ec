"""Give a KV cache to an ONNX decoder that was exported without one."""

import argparse
import sys
from pathlib import Path

from dlop import library
from dlop._cli._other_plugins import add_with
from dlop._errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN.onnx", help="a causal language model; never changed")
    parser.add_argument(
        "output", type=Path, metavar="OUT.onnx", help="the cached model; external weights go to OUT.onnx.data"
    )
    add_with(parser, "the model has")
    parser.add_argument("--no-verify", action="store_true", help="do not run the result beside the original")


def run(args: argparse.Namespace) -> None:
    try:
        from dlop.onnx._kv_cache.files.storage import ModelFile
        from dlop.onnx._kv_cache.injector import inject
        from dlop.onnx._kv_cache.verify import Verifier
    except ModuleNotFoundError as error:
        raise Error(f"kv-cache needs '{error.name}': pip install onnx onnx-ir onnxruntime") from error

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
            _progress("loading both models in ONNX Runtime")
            verifier = Verifier(injection, file, draft, plugins)
            outcomes = []
            for number, scenario in enumerate(verifier.scenarios, 1):
                _progress(f"verifying {number}/{len(verifier.scenarios)}: {scenario.name}")
                outcomes.append(verifier.run(scenario))
            worst = max(outcomes, key=lambda outcome: (not outcome.is_acceptable, outcome.error))
            finding = (
                f"{worst.error:.3g}, in {worst.scenario}, on outputs of up to {worst.largest_output:.3g}"
            )
            if not worst.is_acceptable:
                raise Error(f"the cached model differs from the original by {finding}; nothing was written")
            print(f"Largest error: {finding}")
    print(f"Wrote {args.output}")


def _progress(message: str) -> None:
    print(f"dlop: {message}", file=sys.stderr, flush=True)
