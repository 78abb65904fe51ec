"""Compiled plugins on disk, each in a folder named by a hash of all that went into it.

An entry's file appears whole, by one rename, beside an empty file that is named by its hash. One that does
not match that was damaged later, and is made again. So processes need no lock, and an interrupted build
leaves only a scratch folder, which expires as unused entries do.
"""

import contextlib
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from dlop._build import compiler
from dlop._build.files import move_into_place
from dlop._build.options import Options
from dlop._core.errors import Error

_SCRATCH_PREFIX = "building-"
_OURS = re.compile(rf"[0-9a-f]{{32}}|{_SCRATCH_PREFIX}\w{{8}}")
_KEEP_SECONDS = 30 * 24 * 3600


def _private_folder() -> Path:
    """The cache holds code that we run, so nobody else may be able to write to it."""
    root = os.environ.get("DLOP_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dlop")
    folder = Path(root).expanduser().absolute() / "plugins"
    for level in folder.parent, folder:
        level.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise Error(
            f"the cache '{folder}' must be a folder that only you can write to; "
            "fix it, or name another in $DLOP_CACHE_DIR"
        )
    return folder


def _expire(folder: Path) -> None:
    for entry in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if _OURS.fullmatch(entry.name) and time.time() - entry.stat().st_mtime > _KEEP_SECONDS:
                shutil.rmtree(entry, ignore_errors=True)


def _hash_of(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _is_whole(file: Path) -> bool:
    return file.exists() and file.with_name(_hash_of(file)).exists()


def _cached(digest: str, name: str, make: Callable[[Path], Path]) -> Path:
    """The file `name` of an entry. If it is not there whole, `make` writes it in an empty folder."""
    folder = _private_folder()
    entry = folder / digest[:32]
    file = entry / name
    if not _is_whole(file):
        _expire(folder)
        with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=folder) as scratch:
            made = make(Path(scratch))
            # Another process may have finished first, and have loaded its file by now.
            if not _is_whole(file):
                entry.mkdir(exist_ok=True)
                (entry / _hash_of(made)).touch()
                move_into_place(made, file)
    os.utime(entry)
    return file


def _lookup_or_build(path: Path, options: Options) -> Path:
    sources = compiler.find_sources(path, options)
    # The text that is hashed is the text that is compiled, even if a file is edited meanwhile.
    texts = compiler.in_parallel(compiler.preprocess, sources)
    digest = hashlib.sha256()
    for part in (compiler.toolchain(sources), *texts):
        digest.update(hashlib.sha256(part).digest())
    return _cached(digest.hexdigest(), "plugin.so", lambda scratch: compiler.build(sources, scratch, texts))


def cached_plugin(path: str, options: Options) -> Path:
    try:
        return _lookup_or_build(Path(path), options)
    except OSError as error:
        raise Error(f"cannot compile '{path}': {error}") from error


def cached_plugin_from_text(name: str, text: str) -> Path:
    """The source is cached too, since its path is part of what is hashed."""

    def write(scratch: Path) -> Path:
        (scratch / "source").write_text(text, encoding="utf-8")
        return scratch / "source"

    try:
        source = _cached(hashlib.sha256(text.encode()).hexdigest(), "plugin.cpp", write)
        return _lookup_or_build(source, Options(flags=["-g0"]))
    except OSError as error:
        raise Error(f"cannot compile {name}: {error}") from error
