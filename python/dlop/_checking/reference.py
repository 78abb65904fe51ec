"""Calls a reference's functions as ops are called, and gives their results in the order of the op's."""

import contextlib
import functools
import inspect
import itertools
import json
import os
import runpy
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dlop._checking.channel import Array, Channel
from dlop._core.dtypes import to_numpy
from dlop._core.errors import ArgumentError, Error

Functions = Mapping[str, Callable[..., Any]]

_TIMING_SECONDS = 0.25


@dataclass
class _Param:
    name: str
    is_list: bool
    mut: bool
    saved: bool
    types: list[tuple[str, list[int]] | None]  # of each of its tensors; a size that only the op knows is -1


class _MisfitError(Exception):
    """A function's result is not of the kind that the op gives. Its text follows "its reference"."""


def functions_in(names: Mapping[str, object]) -> Functions:
    return {name: each for name, each in names.items() if callable(each) and name.isidentifier()}


def read_file(path: str | os.PathLike[str]) -> Functions:
    """Runs the file, which may import its neighbours as a script can."""
    path = os.fspath(path)
    if not Path(path).is_file():
        raise ArgumentError(f"the reference must be a Python file; got '{path}', which is no file")
    folder = str(Path(path).absolute().parent)
    sys.path.insert(0, folder)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return functions_in(runpy.run_path(path))
    except Exception as error:
        raise Error(f"cannot run the reference '{path}': {_described(error)}") from error
    finally:
        sys.path.remove(folder)


def _described(error: Exception) -> str:
    own = [each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__]
    line = next((f", at line {each.lineno}" for each in own if not each.filename.startswith("<")), "")
    return f"{type(error).__name__}: {error}{line}"


def _attribute(fields: dict[str, Any]) -> object:
    """JSON has no dtypes, and no infinities."""
    if "float" in fields:
        return float(fields["float"])
    if "dtype" not in fields:
        return fields
    try:
        return to_numpy(fields["dtype"])
    except ArgumentError:
        return fields["dtype"]


@functools.cache
def _keywords(function: Callable[..., Any]) -> frozenset[str] | None:
    """None if it takes any, or does not say."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return frozenset(each.name for each in parameters if each.kind is not each.POSITIONAL_ONLY)


def _bound(
    function: Callable[..., Any], inputs: list[Any], attributes: dict[str, object]
) -> Callable[[], object]:
    """Attributes go by name if the function has their names, and otherwise in order."""
    keywords = _keywords(function)
    if keywords is None or keywords >= attributes.keys():
        return lambda: function(*inputs, **attributes)
    return lambda: function(*inputs, *attributes.values())


def _fitted(param: _Param, value: object, expected: tuple[str, list[int]] | None) -> Array | None:
    if value is None or expected is None:
        return None
    dtype, shape = expected
    array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    if array.dtype.kind in "OSU" or (array.dtype.kind == "c" and dtype[0] != "c"):
        raise _MisfitError(f"must give {dtype} numbers for '{param.name}'; got {array.dtype}")
    if -1 not in shape:
        if [size for size in array.shape if size != 1] != [size for size in shape if size != 1]:
            raise _MisfitError(f"must give the shape {shape} for '{param.name}'; got {list(array.shape)}")
        array = array.reshape(shape)
    if array.dtype.kind in "iu" and dtype[0] in "iu":
        return array.astype(np.uint64 if array.dtype.kind == "u" else np.int64)
    return array.astype(np.complex128 if dtype[0] == "c" else np.float64)


def _spread(param: _Param, value: Any) -> list[Array | None]:
    if not param.is_list or value is None:
        return [_fitted(param, value, each) for each in param.types]
    if not hasattr(value, "__len__") or len(value) != len(param.types):
        raise _MisfitError(f"must give a list of {len(param.types)} arrays for '{param.name}'")
    return [_fitted(param, *pair) for pair in zip(value, param.types, strict=True)]


def _results(
    returned: object, inputs: Sequence[_Param], given: Sequence[Any], outputs: Sequence[_Param]
) -> list[Array | None]:
    """An entry for each output, and then for each input."""
    written = [param for param in inputs if param.mut]
    params = [*(param for param in outputs if not param.saved), *written]
    values = [] if returned is None else [returned]
    if isinstance(returned, tuple | list) and not (len(params) == 1 and params[0].is_list):
        is_alone = isinstance(returned, list) and len(returned) != len(params) and len(params) == 1
        values = [returned] if is_alone else list(returned)
    if len(values) != len(params) and len(values) in (len(outputs), len(outputs) + len(written)):
        params = [*outputs, *written]
    if len(values) > len(params) or not (values or written):
        names = ", ".join(param.name for param in params)
        raise _MisfitError(f"must return ({names}); got {len(values)} values")
    named = {(param.mut, param.name): value for param, value in zip(params, values, strict=False)}
    # A function that returns none of the new values is taken to have written them.
    if not any(mut for mut, _ in named):
        named |= {(True, param.name): value for param, value in zip(inputs, given, strict=True) if param.mut}
    results = [_spread(param, named.get((False, param.name))) for param in outputs]
    results += [_spread(param, named.get((True, param.name))) for param in inputs]
    return list(itertools.chain.from_iterable(results))


def _median_seconds(call: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < _TIMING_SECONDS and len(times) < 10_000:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _answer(functions: Functions, request: dict[str, Any], channel: Channel) -> None:
    inputs, outputs = ([_Param(**each) for each in request[key]] for key in ("inputs", "outputs"))
    arrays = iter(channel.receive_arrays())
    given = [[next(arrays) for _ in param.types] if param.is_list else next(arrays) for param in inputs]
    function = functions[request["op"]]
    try:
        call = _bound(function, given, dict(request["attributes"]))
        tolerance = float(getattr(function, "tolerance", 0))
        start = time.thread_time()
        returned = call()
        seconds = _median_seconds(call) if request["timed"] else time.thread_time() - start
        results = [] if request["timed"] else _results(returned, inputs, given, outputs)
    except _MisfitError as misfit:
        channel.send_text(str(misfit))
    except Exception as error:
        channel.send_text(f"raises {_described(error)}")
    else:
        channel.send_text("")
        channel.send_text(f"{tolerance} {seconds}")
        channel.send_arrays(results)


def serve(functions: Functions, channel: Channel) -> None:
    """Answers the program until it ends. What the functions print stays out of its report."""
    with (
        contextlib.suppress(EOFError, ConnectionError),
        contextlib.redirect_stdout(sys.stderr),
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore"),
    ):
        while True:
            _answer(functions, json.loads(channel.receive_text(), object_hook=_attribute), channel)
            channel.flush()
