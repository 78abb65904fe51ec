"""Streams and memory for DLPack arrays on a device, which the extension calls. PyTorch's have their own way.

CuPy has a current stream and an allocator in that stream's order. JAX shows neither: exporting an array
waits for its values, the op runs on the default stream, and the call waits for the op.

Errors start at the verb, since the extension puts the op and the argument in front.
"""

import sys
from typing import Any

from dlop._core import dtypes
from dlop._core.errors import ArgumentError

_ON_CPU = (1, 3)  # DLPack's CPU, and pinned memory


def package_of(array: object) -> str:
    return type(array).__module__.partition(".")[0]


def namespace_of(array: Any) -> Any:
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return sys.modules.get(package_of(array))


def is_on_device(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] not in _ON_CPU


def current_stream(array: Any) -> Any:
    """The stream that an array's library is using for the array's device, if it says so as CuPy does."""
    find = getattr(getattr(namespace_of(array), "cuda", None), "get_current_stream", None)
    return find(array.__dlpack_device__()[1]) if find and is_on_device(array) else None


def lends_workspace(like: Any) -> bool:
    # CuPy's pool would hand out again the memory that a captured graph goes on using.
    stream = current_stream(like)
    return stream is not None and not (stream.ptr and stream.is_capturing())


def empty(like: Any, shape: tuple[int, ...], dtype: str) -> Any:
    """A new, dense array of the same library and device as `like`."""
    library, wanted = namespace_of(like), dtypes.to_numpy(dtype)
    if not hasattr(library, "empty"):
        raise ArgumentError(f"must be given in out=, since dlop cannot make arrays of {package_of(like)}")
    if current_stream(like) is not None:
        with like.device:
            return library.empty(shape, wanted)
    made = library.empty(shape, dtype=wanted, device=like.device)
    if made.dtype != wanted:
        raise ArgumentError(
            f"is {dtype}, which {package_of(like)} turns into {made.dtype}; enable 64-bit types"
        )
    # JAX may give one buffer for equal scalars.
    return made if shape else made.copy()
