"""What a user may ask of one build."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from dlop._core.errors import ArgumentError

Words = Iterable[str | os.PathLike[str]]


def _words(name: str, given: Words) -> list[str]:
    words = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [None]
    if not all(
        isinstance(each, str | os.PathLike) and os.fspath(each) and "\0" not in str(each) for each in words
    ):
        raise ArgumentError(f"compile: '{name}' must be a list of strings that are not empty; got {given!r}")
    return [str(each) for each in words]


class Options:
    def __init__(
        self, debug: bool = False, flags: Words = (), include_dirs: Words = (), libraries: Words = ()
    ) -> None:
        self.debug, self._flags = bool(debug), _words("flags", flags)
        self.include_dirs = [Path(each).resolve() for each in _words("include_dirs", include_dirs)]
        self._libraries = [
            Path(each).absolute() if "/" in each or {".a", ".o", ".so"} & {*Path(each).suffixes} else each
            for each in _words("libraries", libraries)
        ]
        for folder in self.include_dirs:
            if not folder.is_dir():
                raise ArgumentError(f"compile: 'include_dirs' must have folders; there is none at '{folder}'")
        for file in self._libraries:
            if isinstance(file, Path) and not file.is_file():
                raise ArgumentError(f"compile: 'libraries' must have names or files; there is no '{file}'")

    def compile_flags(self, only_preprocessor: bool) -> list[str]:
        flags = [
            each
            for each in self._flags
            if not only_preprocessor or (each[:2] in ("-D", "-I", "-U") and each[2:])
        ]
        return [*["-DDLOP_DEBUG"] * self.debug, *(f"-I{folder}" for folder in self.include_dirs), *flags]

    def link_flags(self) -> list[str]:
        """A shared library that is given by its file is looked for in that folder when the plugin loads."""
        flags = []
        for each in self._libraries:
            flags.append(str(each) if isinstance(each, Path) else f"-l{each}")
            if isinstance(each, Path) and ".so" in each.suffixes:
                flags += ["-Xlinker", f"-rpath={each.parent}"]
        return flags

    def hashes(self, other_flags: Sequence[str]) -> list[str]:
        """Of the user's files whose code the linker may copy into the plugin."""
        folders = [Path(each[2:]) for each in (*self._flags, *other_flags) if each.startswith("-L")]
        files = [each for each in self._libraries if isinstance(each, Path) and ".so" not in each.suffixes]
        files += [
            folder / f"lib{name}.a" for folder in folders for name in self._libraries if isinstance(name, str)
        ]
        return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()]
