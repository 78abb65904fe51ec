"""A call as an XLA custom call, in the form that bridges/xla/site.h reads."""

import ctypes
import functools
import hashlib
import itertools
import math
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dlop import _bridges
from dlop._library import find_op, source_of
from dlop.jax import _words
from dlop.jax._call import Call, Tensors, Traced
from dlop.library import Op

_TARGET = "dlop"

_bridge = ctypes.CDLL(_bridges.native_path("xla", "jaxlib's headers"))
_bridge.dlop_xla_add_op.restype = ctypes.c_bool
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

_names: dict[Op, str] = {}
_taken: set[str] = set()
_naming = threading.RLock()

for _platform, _handler in ("cpu", _bridge.dlop_xla_cpu), ("CUDA", _bridge.dlop_xla_cuda):
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handler), platform=_platform)


def name_of(op: Op) -> str:
    """Gives the op a name that is the same in every process, unless its library has been replaced."""
    with _naming:
        if op in _names:
            return _names[op]
        source = source_of(op)
        name = op.__qualname__ + "'" * (name_of(source).count("'") if source else 0)
        while name in _taken:
            name += "'"
        address = ctypes.c_void_p(_address(op._handle, b"DlopOp"))
        if not _bridge.dlop_xla_add_op(name.encode(), address):
            raise MemoryError
        _taken.add(name)
        return _names.setdefault(op, name)


def _name_derived(name: bytes) -> None:
    """The bridge calls this for a name that it lacks. An export may name an untraced derivative."""
    library_name, _, op_name = name.decode(errors="replace").rstrip("'").partition(".")
    with _naming:
        for library in dict.fromkeys(op._library for op in _names):
            if library.__name__ == library_name and (op := find_op(library, op_name)):
                name_of(op)


_on_unknown_op = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_name_derived)  # the bridge does not own it
_bridge.dlop_xla_on_unknown_op(_on_unknown_op)


def _aliases(call: Call, inputs: Tensors, results: Tensors) -> dict[int, int]:
    """From operands to the results that take their buffers."""
    ins, outs = call.places(inputs)
    written = enumerate(call.written(inputs), len(outs.params))
    sources = {at: result for result, at in written if inputs[at] is not None}
    for result, param in enumerate(outs.params):
        index = param["views"] if param["reuses"] is None else param["reuses"]
        if index is None or inputs[at := ins.ranges[index].start] is None or results[result] is None:
            continue
        if (inputs[at].shape, inputs[at].dtype) == (results[result].shape, results[result].dtype):
            sources.setdefault(at, result)

    operand, among_results = (
        [0, *itertools.accumulate(tensor is not None for tensor in tensors)] for tensors in (inputs, results)
    )
    return {operand[at]: among_results[result] for at, result in sources.items()}


def _padded(buffer: jax.Array, dim: int, size: jax.Array) -> jax.Array:
    """From elements that lie with no gaps, as if `dim` had `size`, to zeros after that size."""
    outer, bound, inner = math.prod(buffer.shape[:dim]), buffer.shape[dim], math.prod(buffer.shape[dim + 1 :])
    rows = buffer.reshape(outer * bound, inner)
    own = jnp.arange(bound)
    spaced = (
        rows[jnp.arange(outer)[:, None] * size + own]
        if dim and buffer.size
        else rows.reshape(outer, bound, inner)
    )
    return jnp.where((own < size)[:, None], spaced, jnp.zeros((), buffer.dtype)).reshape(buffer.shape)


def _packed(x: jax.Array, dim: int, size: jax.Array) -> jax.Array:
    """The reverse of `_padded`. What follows the elements is not read."""
    if not dim or not x.size:
        return x
    outer, bound = math.prod(x.shape[:dim]), x.shape[dim]
    row, within = jnp.divmod(jnp.arange(outer * bound), jnp.maximum(size, 1))
    return x.reshape(outer * bound, -1).at[row * bound + within].get(mode="clip").reshape(x.shape)


def custom_call(call: Call, inputs: Tensors, key: jax.Array | None, first: int = 0) -> Tensors:
    """`key` has the call's words, as in _words.py. `first` is the index of a random op's first element."""
    types = call.result_types(inputs)
    open_sizes, count = call.open_sizes(inputs), len(call.places(inputs)[1].params)
    true_size = functools.partial(_words.true_size, key, call.num_sizes)
    padded_inputs = {at: own for at, own in call.padded if inputs[at] is not None}
    padded_outputs = {at: own for at, own in call.padded_outputs(inputs).items() if at not in open_sizes}
    packed = {at: _packed(inputs[at], dim, true_size(number)) for at, (dim, number) in padded_inputs.items()}
    operands = [packed.get(at, x) for at, x in enumerate(inputs) if x is not None]
    if key is not None and (call.form["draws"] or call.traced or padded_inputs):
        operands.append(key)

    marks = {at: chr(ord("A") + dim) for at, (dim, _) in open_sizes.items()}
    kinds = {
        name: value.code if isinstance(value, Traced) else "n" if value is None else "-"
        for name, value in call.attributes.items()
    }
    attributes: dict[str, Any] = {
        "op": name_of(call.op),
        "inputs": "".join("0" if x is None else "1" for x in inputs),
        "outputs": "".join("0" if x is None else marks.get(at, "1") for at, x in enumerate(types[:count])),
        "unwanted": str(call.unwanted),
        "first": str(first),
        "kinds": "".join(kinds.values()),
        **{
            f"attr_{name}": _bridges.as_text(call.attributes[name])
            for name, kind in kinds.items()
            if kind == "-"
        },
        **{f"constant_{at}": str(identity) for at, identity in call.constants},
    }
    if call.padded:
        attributes["padded"] = " ".join(
            f"{side} {at} {dim} {number - 1}"
            for side, padded in (("i", padded_inputs), ("o", padded_outputs))
            for at, (dim, number) in padded.items()
        )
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
    spread: list[Any] = [None if t is None else next(results) for t in types]
    for (at, (dim, _)), size in zip(open_sizes.items(), spread[len(spread) - len(open_sizes) :], strict=True):
        spread[at] = _padded(spread[at], dim, size)
    for at, (dim, number) in padded_outputs.items():
        spread[at] = _padded(spread[at], dim, true_size(number))
    return tuple(spread)


def varying_axes(x: jax.Array) -> frozenset[str]:
    """The axes of the enclosing shard_map over which `x` differs."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)
