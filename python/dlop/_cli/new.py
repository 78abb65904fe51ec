"""Start a plugin project: an op with a backward, a test, and a build for CMake and for pip."""

import argparse
import keyword
import re
import shutil
import sys
import unicodedata
from pathlib import Path

from dlop import __version__
from dlop._core.errors import Error

_TEMPLATE = Path(__file__).with_name("template")
_FILES = {
    ".gitignore": "gitignore.in",
    "CMakeLists.txt": "CMakeLists.txt.in",
    "README.md": "README.md.in",
    "build_backend.py": "backend.py.in",
    "pyproject.toml": "pyproject.toml.in",
    "python/@NAME@/__init__.py": "init.py.in",
    "src/@NAME@.cpp": "plugin.cpp.in",
    "tests/reference.py": "reference.py.in",
    "tests/test_@NAME@.py": "test.py.in",
}
_MAX_NAME = 64
# A package of such a name would hide, or be hidden by, one that is used with it. `dlop` is a library too.
_TAKEN = frozenset(
    {"dlop", "dlop_sdk", "numpy", "scipy", "torch", "aten", "prim", "jax", "jaxlib", "onnx", "onnxruntime"}
    | {"pip", "pytest", "setuptools", "build", "build_backend"}
    | {"cmake", "ninja", "lib", "np", "test", "tests"}
    | {*keyword.kwlist, *sys.stdlib_module_names}
)


def _name_for(folder: str) -> str:
    """A name that serves as a library, a Python package and a distribution."""
    letters = unicodedata.normalize("NFKD", folder.casefold())
    bare = "".join(letter for letter in letters if not unicodedata.combining(letter))
    name = "_".join(re.findall("[a-z0-9]+", bare.lower()))[:_MAX_NAME].rstrip("_") or "my_ops"
    if name[0].isdigit():
        return f"ops_{name}"
    return f"{name}_ops" if name in _TAKEN else name


def _write(folder: Path, name: str) -> None:
    for place, source in _FILES.items():
        text = (_TEMPLATE / source).read_text(encoding="utf-8")
        path = folder / place.replace("@NAME@", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace("@NAME@", name).replace("@VERSION@", __version__), encoding="utf-8")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder; it gives the name")


def run(args: argparse.Namespace) -> None:
    folder: Path = args.folder.resolve()
    if folder.exists() and not folder.is_dir():
        raise Error(f"cannot start a project in '{args.folder}': it is not a folder")
    if folder.exists() and (held := min(folder.iterdir(), default=None)):
        raise Error(f"cannot start a project in '{args.folder}': it must be empty, and holds '{held.name}'")
    name = _name_for(folder.name)
    # Written in place, since renaming a finished folder over an empty one would strand a shell that is in it.
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        _write(folder, name)
    except BaseException:
        for path in missing[-1:] or list(folder.iterdir()):
            _remove(path)
        raise
    print(f"Started the project {name}. Its README.md says how to build and test it.")
