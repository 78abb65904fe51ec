import ctypes
import gc
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dlop

Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class Legacy(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("context", ctypes.c_void_p), ("deleter", Deleter))


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


class Producer:
    """An f32 array with null strides, which counts the calls of its deleter."""

    def __init__(self, values, shape, offset=0, code=2, flags=0, major=1):
        self.memory, self.deleted = np.array(values, "f"), 0
        sizes = (ctypes.c_int64 * len(shape))(*shape) if shape else None
        data = self.memory.ctypes.data if values else None
        tensor = Tensor(data, (1, 0), len(shape), (code, 32, 1, 0), sizes, None, offset)
        self.legacy = Legacy(tensor, None, Deleter(self.delete))
        self.versioned = Versioned((major, 0), None, Deleter(self.delete), flags, tensor)

    def delete(self, _):
        self.deleted += 1

    def __dlpack__(self, max_version):
        return new_capsule(ctypes.addressof(self.versioned), b"dltensor_versioned", None)


class LegacyProducer(Producer):
    def __dlpack__(self):
        return new_capsule(ctypes.addressof(self.legacy), b"dltensor", None)


@pytest.mark.parametrize("producer", [Producer, LegacyProducer])
def test_layouts(basics, producer):
    for x, expected in [
        (producer([9, 1, 2], [2], offset=4), [1, 4]),
        (producer([1, 2, 3, 4], [2, 2]), [[1, 4], [9, 16]]),
        (producer([3], []), 9),
        (producer([], [0, 3]), np.empty((0, 3))),
    ]:
        assert np.array_equal(basics.square(x), expected)
        assert x.deleted == 1
    y = producer([0], [1])
    assert basics.square(np.array([3], "f"), out=y) is y
    assert y.memory == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"code": 255}, "code=255"),
        ({"flags": 1}, "read-only"),
        ({"flags": 2}, "gave a copy"),
        ({"major": 2}, "must follow DLPack 1; got version 2"),
    ],
)
def test_a_refused_tensor_is_still_released(basics, options, message):
    y = Producer([0], [1], **options)
    with pytest.raises(dlop.ArgumentError, match=message):
        basics.square(np.ones(1, "f"), out=y)
    assert (y.deleted, y.memory) == (1, 0)


def failing_import(array, like):
    raise MemoryError


@pytest.mark.parametrize("producer", [Producer, LegacyProducer])
@pytest.mark.parametrize(
    ("call", "exports"),
    [
        (lambda ops, x: ops.basics.add(x, "no array"), 1),
        (lambda ops, x: ops.basics.add(x, Producer([1, 2, 3], [3])), 1),
        (lambda ops, x: ops.basics.add(x, Producer([1], [1] * 33)), 1),
        (lambda ops, x: ops.basics.add(x, x, out=np.ones(3, "f")), 2),
        (lambda ops, x: ops.basics.square(np.ones(3, "f"), out=x), 1),
        (lambda ops, x: ops.basics.square.vjp(x, np.ones(3, "f")), 1),
        (lambda ops, x: ops.basics.add.vjp(x, x, x), 3),
        (lambda ops, x: ops.bindings.reverse([x, x, "no array"]), 2),
        (lambda ops, x: ops.bindings.reshape(x, "no shape"), 1),
        (lambda ops, x: ops.bindings.reshape(x, [3]), 1),
        (lambda ops, x: ops.basics.add(x, np.broadcast_to(np.float32(1), (2**58, 1))), 1),
    ],
)
def test_each_deleter_runs_once_however_a_call_fails(basics, bindings, producer, call, exports):
    x = producer([1, 2], [2])
    with pytest.raises((dlop.Error, MemoryError)):
        call(SimpleNamespace(basics=basics, bindings=bindings), x)
    assert x.deleted == exports
    assert basics.square(x).tolist() == [1, 4]
    assert x.deleted == exports + 1


def test_each_deleter_runs_once_when_a_result_is_lost(basics, bindings, monkeypatch):
    monkeypatch.setattr("dlop._core.arrays.import_like", failing_import)
    for call in basics.square, lambda x: bindings.reshape(x, [2, 1]):
        x = Producer([1, 2], [2])
        with pytest.raises((dlop.Error, MemoryError)):
            call(x)
        gc.collect()
        assert x.deleted == 1


def test_each_deleter_runs_once_when_a_kernel_fails(plugin):
    y = Producer([0], [])
    y.versioned.tensor.dtype[:2] = 0, 64  # i64, which the kernel never gets to write
    with pytest.raises(dlop.Error, match="thrown on"):
        plugin("authoring_runtime").string_size(throws=True, out=y)
    assert y.deleted == 1


def test_a_used_capsule_is_not_deleted_again(basics):
    x = Producer([1, 2], [2])
    capsule = x.__dlpack__(None)
    x.__dlpack__ = lambda max_version: capsule
    with pytest.raises(dlop.ArgumentError, match="'b' must give an unused DLPack capsule"):
        basics.add(x, x)
    assert x.deleted == 1


def test_a_view_holds_its_producer(bindings):
    x = Producer([9, 1, 2], [2], offset=4)
    view = bindings.reshape(x, [2, 1])
    assert view.tolist() == [[1], [2]]
    assert np.shares_memory(view, x.memory)
    assert x.deleted == 0
    del view
    gc.collect()
    assert x.deleted == 1


def test_a_producer_may_call_the_same_op(basics):
    class Lazy:
        def __dlpack__(self, **options):
            return basics.add(np.ones(3), np.ones(3)).__dlpack__(**options)

    assert basics.add(np.arange(3.0), Lazy()).tolist() == [2, 3, 4]


def test_jax(basics, bindings):
    x = jax.device_put(jnp.array([1.0, 2, 3]), jax.devices("cpu")[0])
    y = basics.square(x)
    assert isinstance(y, jax.Array)
    assert y.tolist() == [1, 4, 9]
    assert bindings.copy(x.astype(jnp.bfloat16)).dtype == jnp.bfloat16
    assert bindings.reshape(x, [3, 1]).tolist() == [[1], [2], [3]]
    assert basics.square(dlop.Constant(x)).tolist() == [1, 4, 9]
    with pytest.raises(dlop.ArgumentError, match="immutable"):
        basics.square(x, out=x)
    assert x.tolist() == [1, 2, 3]
    with pytest.raises(dlop.ArgumentError, match="square: 'x' "):
        jax.jit(basics.square)(x)
