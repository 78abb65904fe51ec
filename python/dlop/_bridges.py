"""What the bridges to graph runtimes share: their native halves, and attributes as those read them."""

from pathlib import Path
from typing import Any

import numpy as np

from dlop import _native
from dlop._core.errors import ArgumentError, Error
from dlop.library import Library


def native_path(bridge: str, headers: str) -> str:
    path = Path(_native.__file__).with_name("lib") / f"libdlop_{bridge}.so"
    if not path.exists():
        raise Error(f"dlop was built without this bridge, since {headers} were absent; add them and rebuild")
    return str(path)


def checked_library(library: object) -> Library:
    if not isinstance(library, Library):
        raise ArgumentError(
            "register: 'lib' must come from dlop.library.load or compile, or be f.library for an elementwise "
            f"or row function f; got {type(library).__name__}"
        )
    return library


def as_text(value: Any) -> str:
    """A value from rules.plain_attributes, exactly, for AttributeList::add_text."""
    if isinstance(value, tuple):
        return "".join(f"{as_text(item)}\0" for item in value)
    return str(int(value) if isinstance(value, bool) else value)


def as_onnx(value: Any) -> Any:
    """In ONNX's own type where the bridge reads that back exactly, and otherwise as text."""
    items = value if isinstance(value, tuple) else (value,)
    with np.errstate(over="ignore"):
        rounded = any(isinstance(x, float) and float(str(np.float32(x))) != x for x in items)
    if rounded or not items or isinstance(items[0], str):
        return as_text(value)
    numbers = [int(x) if isinstance(x, bool) else x for x in items]
    return numbers if isinstance(value, tuple) else numbers[0]
