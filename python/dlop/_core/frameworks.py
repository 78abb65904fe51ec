"""Frameworks that must see some calls as their own operators. The core imports none: each is entered here."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Framework(NamedTuple):
    # Whether the framework is reading the calling code to compile it, and not running it.
    is_tracing: Callable[[], bool]
    # Imports its module for direct calls, which has `route(op)`: a function that takes the op's arguments.
    load: Callable[[], Any]


by_name: dict[str, Framework] = {}


def module_of(name: str) -> Any:
    """The extension calls this when it first meets one of the framework's tensors."""
    return by_name[name].load()
