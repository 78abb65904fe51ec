"""What the bridges to graph runtimes share: their native halves, and attributes as those read them."""

from pathlib import Path
from typing import Any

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
            f"register: 'lib' must come from dlop.library.load or compile; got {type(library).__name__}"
        )
    return library


def as_text(value: Any) -> str:
    """A value from rules.plain_attributes, exactly, for AttributeList::add_text."""
    if isinstance(value, tuple):
        return "".join(f"{as_text(item)}\0" for item in value)
    return str(int(value) if isinstance(value, bool) else value)
