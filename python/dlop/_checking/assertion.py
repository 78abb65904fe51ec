"""`dlop check` as an assertion."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from types import ModuleType

from dlop._checking.program import run_program
from dlop._checking.reference import functions_in, read_file
from dlop._core.errors import ArgumentError, Error
from dlop._core.op import Op
from dlop._generated import Generated
from dlop._library import Library, checked_path

_Path = str | os.PathLike[str]
_ERROR = "dlop: error: "


def _path_of(plugin: object) -> str:
    library = plugin.library if isinstance(plugin, Generated) else plugin
    if isinstance(library, Library):
        return library.__file__
    if isinstance(plugin, str | bytes | os.PathLike):
        return checked_path(os.fsdecode(plugin), "check")
    advice = f". Pass its library, and ops=['{plugin.__name__}']" if isinstance(plugin, Op) else ""
    raise ArgumentError(
        "check: 'plugin' must be a library, an elementwise or row function, or a path; "
        f"got {type(plugin).__name__}{advice}"
    )


def check(
    plugin: Library | Generated | _Path,
    reference: _Path | ModuleType | Mapping[str, object] | None = None,
    *,
    ops: Sequence[str] = (),
    options: Sequence[str] = (),
) -> str:
    """Run `dlop check`, and return its report. If an op fails or cannot be checked, raise `AssertionError`.

    `plugin` is a library, an elementwise or row function, or the path of a plugin. `reference` is a file, a
    module or a dict of NumPy functions, each with the name of an op. `ops` names the ops to check, and by
    default it checks them all. `options` are options of the command, such as `["--thorough"]`.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    for name, words in [("ops", ops), ("options", options)]:
        if isinstance(words, str) or not all(isinstance(word, str) for word in words):
            raise ArgumentError(f"check: '{name}' must be a list of strings; got {words!r}")
    path = _path_of(plugin)
    if reference is None or isinstance(reference, Mapping):
        file, functions = None, None if reference is None else functions_in(reference)
    elif isinstance(reference, ModuleType):
        file, functions = getattr(reference, "__file__", None), functions_in(vars(reference))
    elif isinstance(reference, str | os.PathLike):
        file, functions = os.fspath(reference), read_file(reference)
    else:
        raise ArgumentError(f"check: 'reference' must be a path, a module or a dict; got {reference!r}")
    with tempfile.TemporaryFile() as output:
        status = run_program(path, ops, [*options, *[f"--reference={file}"] * bool(file)], functions, output)
        output.seek(0)
        report = output.read().decode(errors="replace")
    if report.startswith(_ERROR):
        raise Error(report.removeprefix(_ERROR).strip())
    if status != 0:
        raise AssertionError(f"dlop check did not pass:\n{report}")
    return report
