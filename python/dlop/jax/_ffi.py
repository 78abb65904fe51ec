"""A call as an XLA custom call, in the form that bridges/xla/site.h reads."""

import ctypes
import hashlib
import threading
from typing import Any

import jax
import numpy as np

from dlop import _bridges
from dlop.jax._call import Call, Tensors
from dlop.library import Op

_TARGET = "dlop"

_bridge = ctypes.CDLL(_bridges.native_path("xla", "jaxlib's headers"))
_bridge.dlop_xla_add_op.restype = ctypes.c_bool
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

_names: dict[Op, str] = {}
_taken: set[str] = set()
_naming = threading.Lock()

for _platform, _handler in ("cpu", _bridge.dlop_xla_cpu), ("CUDA", _bridge.dlop_xla_cuda):
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handler), platform=_platform)


def add_op(op: Op) -> None:
    """Gives the op a name that is the same in every process, unless its library has been replaced."""
    with _naming:
        name = op.__qualname__
        while name in _taken:
            name += "'"
        address = ctypes.c_void_p(_address(op._handle, b"DlopOp"))
        if not _bridge.dlop_xla_add_op(name.encode(), address):
            raise MemoryError
        _taken.add(name)
        _names[op] = name


def _aliases(call: Call, inputs: Tensors, results: Tensors) -> dict[int, int]:
    """From operands to the results that take their buffers."""
    written = call.written(inputs)
    count = len(results) - len(written)
    sources = {at: result for result, at in enumerate(written, count)}
    for result, param in enumerate(call.places(inputs)[1].params):
        at = param["views"] if param["reuses"] is None else param["reuses"]
        if at is None or at >= len(inputs) or inputs[at] is None or results[result] is None:
            continue
        if (inputs[at].shape, inputs[at].dtype) == (results[result].shape, results[result].dtype):
            sources.setdefault(at, result)

    def among_present(tensors: Tensors, at: int) -> int:
        return sum(tensor is not None for tensor in tensors[:at])

    return {among_present(inputs, at): among_present(results, result) for at, result in sources.items()}


def custom_call(call: Call, inputs: Tensors, key: jax.Array | None, first: int = 0) -> Tensors:
    """`key` is a random op's seed and offset as four uint32s, and `first` the index of its first element."""
    types = call.result_types(inputs)
    operands = [x for x in (*inputs, key) if x is not None]

    def presence(tensors: Tensors) -> str:
        return "".join("0" if tensor is None else "1" for tensor in tensors)

    attributes: dict[str, Any] = {
        "op": _names[call.op],
        "inputs": presence(inputs),
        "outputs": presence(types[: len(types) - len(call.written(inputs))]),
        "unwanted": str(call.unwanted),
        "first": str(first),
        **{f"attr_{name}": _bridges.as_text(value) for name, value in call.attributes.items()},
    }
    spelling = repr((attributes, [(x.dtype.name, x.shape) for x in operands]))
    digest = int.from_bytes(hashlib.blake2b(spelling.encode(), digest_size=8).digest(), signed=True)
    attributes["_hash"] = np.int64(digest)  # XLA sorts attributes by name

    aliases = _aliases(call, inputs, types)
    kind: dict[str, Any] = {}
    if varying := frozenset().union(*map(varying_axes, operands)):
        unsplit = jax.sharding.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
        kind = {"sharding": unsplit, "manual_axis_type": jax.sharding.ManualAxisType(varying=varying)}
    present = [jax.ShapeDtypeStruct(t.shape, t.dtype, **kind) for t in types if t is not None]
    run = jax.ffi.ffi_call(_TARGET, present, has_side_effect=not present, input_output_aliases=aliases)
    results = iter(run(*operands, **attributes))
    return tuple(None if t is None else next(results) for t in types)


def varying_axes(x: jax.Array) -> frozenset[str]:
    """The axes of the enclosing shard_map over which `x` differs."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)
