"""Load plugins, and compile them from source."""

from dlop._core.op import Op
from dlop._library import Library, compile, load

__all__ = ["Library", "Op", "compile", "load"]
