"""What the bridges to graph runtimes share: their native halves, and attributes as those read them."""

from pathlib import Path
from typing import Any

import numpy as np

from dlop import _native
from dlop._core import dtypes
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
            f"register: 'lib' must come from dlop.library.load or compile; got {type(library).__name__}"
        )
    return library


def plain_value(kind: str, value: Any) -> Any:
    """An attribute that the host has accepted as a `kind`, in Python's own hashable types."""
    if kind.endswith("[]"):
        return tuple(plain_value(kind[:-2], item) for item in value)
    if kind == "dtype":
        return dtypes.name_of(value)
    return {"int": int, "float": float, "bool": bool, "str": str}[kind](np.asarray(value, object).item())


def as_text(value: Any) -> str:
    """A plain value, exactly, for AttributeList::add_text."""
    if isinstance(value, tuple):
        return "".join(f"{as_text(item)}\0" for item in value)
    return str(int(value) if isinstance(value, bool) else value)
