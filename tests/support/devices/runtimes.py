"""Streams, memory and graphs, in one form for the simulated device and for a GPU.

To dlop a runtime is an array library with CuPy's manners: see `cuda` and `empty`.
"""

import contextlib
import ctypes as c
import functools
import os
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from toolchain import ROOT

import dlop
from devices.arrays import Array
from dlop._build.cache import cached_plugin_from_text
from dlop._library import load_file

P = c.c_void_p


class Runtime:
    def __init__(self):
        self.cuda = SimpleNamespace(get_current_stream=self.current_stream)
        self.arrays_made = 0

    def empty(self, shape, dtype, index=None):
        self.arrays_made += 1
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return Array(self.allocate(size, self.current_index() if index is None else index), shape, dtype)

    def array(self, values, dtype=np.float32, index=0):
        values = np.asarray(values, dtype)
        return self.empty(values.shape, dtype, index).set(values)


class Simulated(Runtime):
    name, device_type, count = "ext_dev", 12, 2

    def __init__(self):
        super().__init__()
        self.driver = c.CDLL(Path(dlop.__file__).parent / "lib/dlop/backend_ext_dev.so", c.RTLD_GLOBAL)
        self.streams = {}
        for index in range(self.count):
            self.make_current(self.new_stream(index))

    def call(self, name, *arguments, gives=None):
        function = self.driver[f"simulated_{name}"]
        function.restype = gives
        return function(*arguments)

    def faults(self):
        return self.call("take_faults", gives=c.c_char_p).decode().splitlines()

    def counted(self, what):
        return self.call("count", what.encode(), gives=c.c_int64)

    def compile(self, source):
        """A plugin with its .cu files compiled as C++."""
        files = sorted(source.glob("*.c[pu]*")) if source.is_dir() else [source]
        files = [file for file in files if file.suffix in (".cpp", ".cu")]
        if not any(file.suffix == ".cu" for file in files):
            return dlop.library.compile(source)
        whole = "".join(f'#include "{file}"\n' for file in ["dlop/plugin/cuda.hpp", *files])
        flags = f"-O1 -fno-strict-aliasing -I'{ROOT}/tests/support/simulator/stand_ins'"
        with mock.patch.dict(os.environ, CXXFLAGS=flags):
            return load_file(cached_plugin_from_text(source.stem, whole), replace=True)

    def has_context(self):
        return self.call("context", gives=c.c_int) >= 0

    def current_index(self):
        return max(self.call("context", gives=c.c_int), 0)

    @contextlib.contextmanager
    def current_device(self, index):
        previous = self.call("context", gives=c.c_int)
        self.call("set_context", index)
        try:
            yield
        finally:
            self.call("set_context", previous)

    def new_stream(self, index=0, default=False):
        address = 0 if default else self.call("new_stream", index, gives=P)
        stream = SimpleNamespace(ptr=address, index=index, capturing=False)
        stream.is_capturing = lambda: stream.capturing
        return stream

    def current_stream(self, index):
        return self.streams[index]

    def make_current(self, stream):
        self.streams[stream.index] = stream
        self.call("expect_stream", stream.index, P(stream.ptr))

    @contextlib.contextmanager
    def on(self, stream):
        previous = self.streams[stream.index]
        self.synchronize()
        self.make_current(stream)
        try:
            yield
        finally:
            self.synchronize()
            self.make_current(previous)

    def synchronize(self):
        for stream in self.streams.values():
            self.call("synchronize", P(stream.ptr))

    def allocate(self, size, index):
        memory = Memory(self, index, self.call("allocate", index, c.c_size_t(size), gives=P))
        weakref.finalize(memory, self.call, "release", P(memory.address), P(self.streams[index].ptr))
        return memory

    def upload(self, memory, data):
        stream = self.streams[memory.index]
        self.call("upload", P(memory.address), data, c.c_size_t(len(data)), P(stream.ptr))

    def download(self, memory, size):
        data, stream = c.create_string_buffer(size), self.streams[memory.index]
        self.call("download", data, P(memory.address), c.c_size_t(size), P(stream.ptr))
        return data.raw

    @contextlib.contextmanager
    def busy(self):
        """Nothing within may wait for the device."""
        self.call("forbid_waits", True)
        try:
            yield
        finally:
            self.call("forbid_waits", False)

    @contextlib.contextmanager
    def capture(self):
        stream, graph = self.streams[0], SimpleNamespace()
        self.call("begin_capture", P(stream.ptr))
        stream.capturing = True
        try:
            yield graph
        finally:
            stream.capturing = False
            recorded = P(self.call("end_capture", P(stream.ptr), gives=P))
            graph.replay = lambda: self.call("replay", recorded, P(self.streams[0].ptr))


class Cuda(Runtime):
    name, device_type = "cuda", 2
    current_index = staticmethod(torch.cuda.current_device)
    current_device = torch.cuda.device
    synchronize = staticmethod(torch.cuda.synchronize)
    compile = staticmethod(dlop.library.compile)

    @functools.cached_property
    def count(self):
        return torch.cuda.device_count()

    def has_context(self):
        context = P()
        assert c.CDLL("libcuda.so.1").cuCtxGetCurrent(c.byref(context)) == 0
        return bool(context)

    def faults(self):
        self.synchronize()
        return []

    def new_stream(self, index=0):
        return torch.cuda.Stream(index)

    def current_stream(self, index):
        stream = torch.cuda.current_stream(index)
        return SimpleNamespace(ptr=stream.cuda_stream, is_capturing=torch.cuda.is_current_stream_capturing)

    @contextlib.contextmanager
    def on(self, stream):
        self.synchronize()
        with torch.cuda.stream(stream):
            yield
        self.synchronize()

    def allocate(self, size, index):
        tensor = torch.full((size,), 0xFF, dtype=torch.uint8, device=torch.device("cuda", index))
        memory = Memory(self, index, tensor.data_ptr())
        memory.tensor = tensor
        return memory

    def upload(self, memory, data):
        pinned = torch.from_numpy(np.frombuffer(data, np.uint8).copy()).pin_memory()
        memory.tensor[: len(data)].copy_(pinned, non_blocking=True)

    def download(self, memory, size):
        return memory.tensor[:size].cpu().numpy().tobytes()

    @contextlib.contextmanager
    def busy(self):
        """Nothing within may wait for the device, which spins meanwhile for about a second."""
        torch.cuda._sleep(2_000_000_000)
        spun = torch.cuda.current_stream().record_event()
        yield
        # The sanitizer waits for reasons of its own.
        assert os.environ.get("DLOP_SANITIZING") or not spun.query(), "the host waited for the device"

    @contextlib.contextmanager
    def capture(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph


class Memory:
    def __init__(self, runtime, index, address):
        self.runtime, self.index, self.address = runtime, index, address
