"""Run one op on .npy files."""

import argparse
import contextlib
import io
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dlop import library, seed
from dlop._build.files import move_into_place, scratch_beside
from dlop._cli._other_plugins import add_with
from dlop._core.errors import ArgumentError, Error

if TYPE_CHECKING:
    from dlop._native import Form

_BOOLS = {"true": True, "false": False, "1": True, "0": False}
_PARSERS: dict[str, Callable[[str], object]] = {
    "int": int,
    "float": float,
    "bool": lambda text: _BOOLS[text.strip().lower()],
    "str": str,
    "dtype": str,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plugin", metavar="X.so", help="the plugin")
    parser.add_argument("op", metavar="OP", help="the op's name")
    parser.add_argument(
        "inputs", nargs="*", metavar="A.npy", help="the inputs, with - to skip an optional one"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        action="extend",
        nargs="+",
        default=[],
        metavar="Y.npy",
        help="a file for each output, and then for each input that the op writes",
    )
    parser.add_argument(
        "-a",
        "--attr",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an attribute, such as k=2, causal=true, stride=1,2 or lo=None",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="the seed for a random op")
    add_with(parser, "this one calls")


def _read(path: str) -> NDArray[Any]:
    try:
        with Path(path).open("rb") as file:
            source = file if file.seekable() else io.BytesIO(file.read())  # NumPy cannot read a pipe
            array: NDArray[Any] = np.lib.format.read_array(source, allow_pickle=False)
    except Exception as error:  # NumPy raises many kinds for a damaged header
        raise Error(f"cannot read '{path}' as a .npy file: {error}") from None
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def _parse(text: str, kind: str) -> object:
    if not kind.endswith("[]"):
        return _PARSERS[kind](text)
    items = text.removeprefix("[").removesuffix("]")
    return [_parse(item.strip(), kind.removesuffix("[]")) for item in items.split(",")] if items else []


def _attributes(form: "Form", settings: list[str]) -> dict[str, object]:
    kinds = {attribute["name"]: attribute["type"] for attribute in form["attributes"]}
    optional = {attribute["name"] for attribute in form["attributes"] if attribute["optional"]}
    values: dict[str, object] = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals or name not in kinds:
            raise ArgumentError(
                f"{form['name']}: expected NAME=VALUE for one of its attributes "
                f"({', '.join(kinds) or 'it has none'}); got '{setting}'"
            )
        if name in values:
            raise ArgumentError(f"{form['name']}: '{name}' is given twice")
        try:
            values[name] = None if name in optional and text == "None" else _parse(text, kinds[name])
        except (ValueError, KeyError):
            raise ArgumentError(f"{form['name']}: '{name}' must be {kinds[name]}; got '{text}'") from None
    return values


def _inputs(form: "Form", paths: list[str]) -> dict[str, Any]:
    params = form["inputs"]
    lists = [param["name"] for param in params if param["variadic"]]
    singles = len(params) - len(lists)
    if len(paths) > singles and not lists:
        raise ArgumentError(f"{form['name']}: takes at most {singles} inputs; got {len(paths)}")
    length, rest = divmod(max(len(paths) - singles, 0), len(lists) or 1)
    if rest:
        raise ArgumentError(
            f"{form['name']}: takes {singles} inputs, and as many for each of its lists "
            f"({', '.join(lists)}); got {len(paths)} in all"
        )
    arrays = (None if path == "-" else _read(path) for path in paths)
    return {
        param["name"]: list(itertools.islice(arrays, length)) if param["variadic"] else next(arrays, None)
        for param in params
    }


def _spread(values: list[Any]) -> list[Any]:
    return list(itertools.chain.from_iterable(each if isinstance(each, list) else [each] for each in values))


def _check_storable(op: str, results: list[Any], targets: list[Path]) -> None:
    if len(results) != len(targets):
        raise ArgumentError(f"{op}: gives {len(results)} arrays, but -o names {len(targets)} files")
    for result, target in zip(results, targets, strict=True):
        # NumPy would store the dtypes of ml_dtypes as bare bytes.
        if not isinstance(result, np.ndarray) or result.dtype.type.__module__ != "numpy":
            raise Error(f"cannot write '{target}': .npy holds only dense arrays of NumPy's own dtypes")


def run(args: argparse.Namespace) -> None:
    for path in args.other_plugins:
        library.load(path)
    op = library.load(args.plugin)[args.op]
    form = op._forms[0]
    targets: list[Path] = args.output
    if len({os.path.realpath(target) for target in targets}) < len(targets):
        raise ArgumentError("-o names one file twice")
    for path in args.plugin, *args.other_plugins:
        if any(target.exists() and target.samefile(path) for target in targets):
            raise ArgumentError(f"-o names the plugin, '{path}'")
    attributes = _attributes(form, args.attr)
    inputs = _inputs(form, args.inputs)
    if args.seed is not None:
        seed(args.seed)

    with contextlib.ExitStack() as stack:
        drafts = [stack.enter_context(scratch_beside(target)) / "result.npy" for target in targets]
        returned = op(**inputs, **attributes)
        outputs = list(returned) if isinstance(returned, tuple) else [returned]
        written = [inputs[param["name"]] for param in form["inputs"] if param["mut"]]
        results = [result for result in _spread(outputs + written) if result is not None]
        _check_storable(args.op, results, targets)
        for result, draft in zip(results, drafts, strict=True):
            np.save(draft, np.asarray(result, order="C"), allow_pickle=False)
        for draft, target in zip(drafts, targets, strict=True):
            move_into_place(draft, target)
