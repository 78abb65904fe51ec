"""Arrays on a runtime's device, with any dtype and strides."""

import ctypes as c

import numpy as np
from helper_requests import Tensor, tensor

_new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(("PyCapsule_New", c.pythonapi))


class _Managed(c.Structure):
    _fields_ = (("tensor", Tensor), ("context", c.c_void_p), ("deleter", c.c_void_p))


class Array:
    """`strides` and `offset` are in bytes."""

    def __init__(self, memory, shape, dtype, strides=None, offset=0):
        self.memory, self.shape, self.dtype, self.offset = memory, tuple(shape), np.dtype(dtype), offset
        self.runtime = memory.runtime
        self.size = int(np.prod(self.shape))
        made = tensor(np.empty((0,) * len(self.shape), dtype))
        made.data, made.byte_offset = (memory.address, offset) if self.size else (None, 0)
        made.device_type, made.device_id = self.__dlpack_device__()
        longs = c.c_int64 * len(self.shape)
        made.shape = longs(*self.shape)
        made.strides = (strides and longs(*(step // self.dtype.itemsize for step in strides))) or None
        self.tensor, self._managed = made, _Managed(made)

    def __array_namespace__(self):
        return self.runtime

    def __dlpack_device__(self):
        return self.runtime.device_type, self.memory.index

    def __dlpack__(self, stream=None, max_version=None):
        if stream != -1:
            self.runtime.synchronize()
        return _new_capsule(c.addressof(self._managed), b"dltensor", None)

    @property
    def device(self):
        return self.runtime.current_device(self.memory.index)

    def view(self, shape, strides=None, offset=0):
        return Array(self.memory, shape, self.dtype, strides, offset)

    # The rest is for dense arrays that start their memory.
    def set(self, values):
        self.runtime.upload(self.memory, np.asarray(values, self.dtype).tobytes())
        return self

    def get(self):
        data = self.runtime.download(self.memory, self.size * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(self.shape).copy()

    def tolist(self):
        return self.get().tolist()

    def copy(self):
        return self.runtime.array(self.get(), self.dtype, self.runtime.current_index())  # as CuPy does


class Csr:
    """As CuPy's."""

    format = "csr"

    def __init__(self, parts, shape):
        (self.data, self.indices, self.indptr), self.shape = parts, shape
