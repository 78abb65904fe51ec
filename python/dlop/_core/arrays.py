"""The rare and slow parts of handling dense arrays, which the extension calls.

Their errors start at the verb, since the extension puts the op and the argument in front.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlop._core.devices import current_stream, is_on_device, namespace_of, package_of
from dlop._core.errors import ArgumentError

# Their DLPack capsules carry no read-only flag.
_IMMUTABLE_PACKAGES = ("jax", "jaxlib", "tensorflow")


def is_torch(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def admit_numpy(array: NDArray[Any] | np.generic) -> NDArray[Any]:
    """A NumPy scalar as an array, or a subclass as it is if it means no more than its elements."""
    if isinstance(array, np.generic):
        return np.asarray(array)
    if isinstance(array, np.ma.MaskedArray):
        raise ArgumentError("is a masked array, whose mask an op would ignore; pass array.filled(value)")
    if type(array).__array_ufunc__ is not np.ndarray.__array_ufunc__:
        raise ArgumentError(
            f"is a {type(array).__name__}, which has its own rules of arithmetic; pass np.asarray(array)"
        )
    return array


def private_copy(array: Any) -> Any:
    """A dense, aligned copy in native byte order, which shares no memory with `array`."""
    if isinstance(array, np.ndarray | np.generic):
        return np.array(admit_numpy(array), dtype=array.dtype.newbyteorder("="), order="C")
    if is_torch(array):
        return array.clone(memory_format=sys.modules["torch"].contiguous_format)
    if current_stream(array) is not None:
        with array.device:  # CuPy copies to the current device
            return array.copy()
    if is_on_device(array):
        return array.copy()
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__().asarray(array, copy=True)
    return import_like(np.array(np.from_dlpack(array), order="C"), array)


def zeros_like(array: Any) -> Any:
    namespace = namespace_of(array)
    if hasattr(namespace, "zeros_like"):
        return namespace.zeros_like(array)
    return import_like(np.zeros_like(np.from_dlpack(array)), array)


def stretched(array: Any, shape: tuple[Any, ...]) -> Any:
    """A new array of this shape, to which `array` broadcasts."""
    namespace = namespace_of(array)
    if hasattr(namespace, "broadcast_to"):
        return private_copy(namespace.broadcast_to(array, shape))
    return import_like(private_copy(np.broadcast_to(np.from_dlpack(array), shape)), array)


def export(array: Any) -> object:
    """A DLPack capsule, versioned if the producer can make one."""
    # On the producer's own stream there is nothing to wait for, which -1 tells it.
    order = {} if current_stream(array) is None else {"stream": -1}
    try:
        return array.__dlpack__(max_version=(1, 3), **order)
    except TypeError:
        if "jax" in sys.modules and isinstance(array, sys.modules["jax"].core.Tracer):
            raise ArgumentError(
                "is being traced by JAX, so call the op that dlop.jax.register gives"
            ) from None
        return array.__dlpack__(**order)


def require_mutable(array: object) -> None:
    if package_of(array) in _IMMUTABLE_PACKAGES:
        raise ArgumentError(f"is written by the op, but arrays of {package_of(array)} are immutable")


def import_like(exporter: Any, like: object) -> Any:
    """`exporter` as the type of array that `like` is, or as NumPy's if that library cannot import."""
    if is_on_device(exporter) and isinstance(like, type(exporter)):
        return exporter
    from_dlpack = getattr(namespace_of(like), "from_dlpack", np.from_dlpack)
    return from_dlpack(exporter)
