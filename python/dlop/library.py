"""Load plugins, and compile them from source."""

from dlop._library import Library, compile, load
from dlop._op import Op

__all__ = ["Library", "Op", "compile", "load"]
