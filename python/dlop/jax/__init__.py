"""Plugin ops as JAX functions, which work under `jit`, `grad`, `vmap` and sharding."""

from types import ModuleType

from dlop import _bridges
from dlop.jax._function import Function
from dlop.library import Library

__all__ = ["register"]

_registered: dict[Library, ModuleType] = {}


def register(library: Library) -> ModuleType:
    """An object whose attributes are the library's ops, for JAX arrays. A repeat gives the same object."""
    if _bridges.checked_library(library) not in _registered:
        ops = ModuleType(library.__name__, f"The ops of the dlop library {library.__name__}, for JAX.")
        functions = {op.__name__: Function(library, op) for op in library}
        vars(ops).update({name: functions[name] for name in library.__all__}, __all__=library.__all__)
        _registered.setdefault(library, ops)
    return _registered[library]
