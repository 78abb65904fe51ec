"""Runs a test that was written for the CPU's arrays on another device, with each array laid out the same."""

import contextlib
import ctypes as c
import functools

import numpy as np
import scipy.sparse
import torch
from helper_requests import BF16, Helpers, Tensor

import dlop
from devices.arrays import Array, Csr


def _as_numpy(tensor):
    return tensor.view(torch.int16).numpy().view(BF16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def _as_torch(array):
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _owner_bounds(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array.base, torch.Tensor):
        storage = array.base.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    return np.lib.array_utils.byte_bounds(array)


class Mirror(contextlib.AbstractContextManager):
    """Copies to a device all the memory that arrays lie in, and copies back what has changed."""

    def __init__(self, runtime):
        self.runtime, self.regions, self.originals, self.has_torch = runtime, {}, {}, False

    def put(self, value):
        if isinstance(value, tuple | list):
            return tuple(map(self.put, value))
        if isinstance(value, dlop.RowSparse):
            return dlop.RowSparse(self.put(value.indices), self.put(value.values), value.shape)
        if scipy.sparse.issparse(value):
            return Csr([self.put(part) for part in (value.data, value.indices, value.indptr)], value.shape)
        if not isinstance(value, np.ndarray | torch.Tensor):
            return value
        self.has_torch |= torch.is_tensor(value)
        array = _as_numpy(value) if torch.is_tensor(value) else value
        low, high = bounds = _owner_bounds(array)
        if bounds not in self.regions:
            memory, data = self.runtime.allocate(high - low, 0), c.string_at(low, high - low)
            self.runtime.upload(memory, data)
            self.regions[bounds] = memory, data
        made = Array(
            self.regions[bounds][0], array.shape, array.dtype, array.strides, array.ctypes.data - low
        )
        self.originals[made] = value
        return made

    def get(self, value):
        if isinstance(value, tuple):
            return tuple(map(self.get, value))
        if isinstance(value, dlop.RowSparse):
            return dlop.RowSparse(value.indices.get(), value.values.get(), value.shape)
        if isinstance(value, Csr):
            matrix = scipy.sparse.csr_array(value.shape)
            matrix.data, matrix.indices, matrix.indptr = (
                value.data.get(),
                value.indices.get(),
                value.indptr.get(),
            )
            return matrix
        if value is None or value in self.originals:
            return self.originals.get(value)
        return _as_torch(value.get()) if self.has_torch else value.get()

    def __exit__(self, *exception):
        for (low, high), (memory, before) in self.regions.items():
            if (after := self.runtime.download(memory, high - low)) != before:
                c.memmove(low, after, high - low)
        faults = self.runtime.faults()
        assert faults == [], faults


def _call(runtime, function, *arguments, **named):
    with Mirror(runtime) as mirror:
        named = {name: mirror.put(value) for name, value in named.items()}
        return mirror.get(function(*map(mirror.put, arguments), **named))


class MirroredLibrary:
    def __init__(self, runtime, library):
        for op in library:
            mirrored = functools.partial(_call, runtime, op)
            mirrored.vjp = functools.partial(_call, runtime, op.vjp)
            setattr(self, op.__name__, mirrored)


class MirroredHelpers(Helpers):
    def __init__(self, runtime, library):
        super().__init__(library)
        self.runtime, self.device, self.on = runtime, runtime.name, runtime.array([0])

    @staticmethod
    def _place(mirror, described):
        placed = mirror.put(described.array).tensor
        for field in ("data", "byte_offset", "device_type"):
            setattr(described, field, getattr(placed, field))

    def send(self, helper, request):
        with Mirror(self.runtime) as mirror:
            for operand in request.operands:
                if isinstance(operand, Tensor):
                    self._place(mirror, operand)
            super().send(helper, request)

    def _move(self, op, source, target):
        with Mirror(self.runtime) as mirror:
            self._place(mirror, source)
            self._place(mirror, target)
            super()._move(op, source, target)
