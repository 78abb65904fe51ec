"""Builds the helpers' requests from NumPy arrays, for the plugin tests/plugins/helpers.cpp."""

import ctypes as c

import ml_dtypes
import numpy as np
import torch
from hypothesis import strategies as st

BF16 = ml_dtypes.bfloat16
E4M3 = ml_dtypes.float8_e4m3fn
E5M2 = ml_dtypes.float8_e5m2
FLOATS = [np.float32, np.float64, np.float16, BF16]
# Of a, b and c.
GEMM_DTYPES = [
    *[(t, t, t) for t in FLOATS],
    (np.float16, np.float16, np.float32),
    (BF16, BF16, np.float32),
    *[(a, np.int8, c) for a in (np.int8, np.uint8) for c in (np.int32, np.float32)],
    (E4M3, E4M3, np.float32),
    (E4M3, E5M2, BF16),
    (E5M2, E4M3, np.float16),
]
TOLERANCE = {np.float64: 1e-12, np.float32: 2e-5, np.float16: 2e-3, BF16: 1e-2}

# In the order of DLOP_ACTIVATION_*.
ACTIVATIONS = {
    "none": lambda x: x * 1,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "silu": torch.nn.functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
PASSES = ["forward", "grad_input", "grad_weight"]

_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12, "i": 0, "u": 1, "f": 2, "c": 5, "b": 6}


class Tensor(c.Structure):
    _fields_ = [
        ("data", c.c_void_p),
        ("device_type", c.c_int32),
        ("device_id", c.c_int32),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    ]


def _operands(*names):
    return [(name, c.POINTER(Tensor)) for name in names]


class Gemm(c.Structure):
    _fields_ = [
        ("struct_size", c.c_size_t),
        *_operands("a", "b", "c", "bias"),
        ("alpha", c.c_double),
        ("beta", c.c_double),
        ("activation", c.c_int32),
    ]


class Conv(c.Structure):
    _fields_ = [
        ("struct_size", c.c_size_t),
        ("which", c.c_int32),
        ("activation", c.c_int32),
        *_operands("x", "w", "y", "bias"),
        *[(name, c.c_int64 * 3) for name in ("stride", "padding", "dilation")],
        ("groups", c.c_int64),
    ]


class Activate(c.Structure):
    _fields_ = [("struct_size", c.c_size_t), *_operands("x", "grad", "y"), ("activation", c.c_int32)]


def tensor(array):
    """A DLTensor over an array. It has a byte offset, and null strides if the array is dense."""
    longs = c.c_int64 * array.ndim
    code = _CODES.get(array.dtype.name, _CODES.get(array.dtype.kind))
    strides = None if array.flags.c_contiguous else longs(*(s // array.itemsize for s in array.strides))
    data, offset = (array.ctypes.data - 3, 3) if array.size else (None, 0)
    made = Tensor(data, 1, 0, array.ndim, code, 8 * array.itemsize, 1, longs(*array.shape), strides, offset)
    made.array = array
    return made


def _request(kind, before, operands, after):
    operands = [x if x is None or isinstance(x, Tensor) else tensor(x) for x in operands]
    request = kind(c.sizeof(kind), *before, *(x if x is None else c.pointer(x) for x in operands), *after)
    request.operands = operands
    return request


def _number(name, names):
    return list(names).index(name) if isinstance(name, str) else name


def gemm_request(a, b, out, bias=None, alpha=1.0, beta=0.0, activation="none"):
    return _request(Gemm, (), (a, b, out, bias), (alpha, beta, _number(activation, ACTIVATIONS)))


class Helpers:
    """The helpers, called through the loaded plugin."""

    device = "cpu"

    def __init__(self, library):
        self.library = library
        self.on = np.zeros(1, np.float32)

    def send(self, helper, request):
        getattr(self.library, helper)(self.on, request=0 if request is None else c.addressof(request))

    def gemm(self, *operands, **options):
        self.send("gemm", gemm_request(*operands, **options))

    def fused_gemm(self, addend, before, *operands, **options):
        parts = [
            gemm_request(*operands, **options),
            *(x if x is None else tensor(x) for x in (addend, before)),
        ]
        self.library.fused_gemm(self.on, *(0 if part is None else c.addressof(part) for part in parts))

    def conv(self, which, x, w, y, bias=None, activation="none", groups=1, **window):
        lists = [window.get(n, [v] * 3) for n, v in (("stride", 1), ("padding", 0), ("dilation", 1))]
        head = _number(which, PASSES), _number(activation, ACTIVATIONS)
        self.send("conv", _request(Conv, head, (x, w, y, bias), (*map(tuple, lists), groups)))

    def activate(self, activation, x, y, grad=None):
        number = _number(activation, ACTIVATIONS)
        self.send("activate", _request(Activate, (), (x, grad, y), (number,)))

    def copy(self, source, target):
        self._move(self.library.copy, tensor(source), tensor(target))

    def sum(self, source, target):
        self._move(self.library.sum, tensor(source), tensor(target))

    def _move(self, op, source, target):
        op(self.on, source=c.addressof(source), target=c.addressof(target))


seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def random(rng, shape, dtype):
    if np.issubdtype(dtype, np.integer):
        limit = np.iinfo(dtype)
        return rng.integers(max(limit.min, -1000), min(limit.max, 1000), shape, dtype, endpoint=True)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def scatter(rng, values):
    """The same values in a random layout: permuted, padded, stepped, reversed or misaligned."""
    rank = values.ndim
    kind = rng.choice(["dense", "permuted", "padded", "wild"])
    order = np.arange(rank) if kind == "dense" else rng.permutation(rank)
    steps = rng.choice([1, 1, 2, -1], rank) if kind == "wild" else np.ones(rank, int)
    margins = rng.integers(0, 3, rank) if kind in ("padded", "wild") else np.zeros(rank, int)
    sizes = [values.shape[i] * abs(steps[i]) + margins[i] for i in order]
    skew = int(rng.integers(0, 2)) if kind == "wild" else 0
    memory = np.full(int(np.prod(sizes)) * values.itemsize + skew, 0xFF, np.uint8)  # NaN, as any float
    whole = memory[skew:].view(values.dtype).reshape(sizes).transpose(np.argsort(order))
    view = whole[(*(slice(None, None, step) for step in steps), ...)][(*map(slice, values.shape), ...)]
    view[...] = values
    return view


def exact(array):
    return torch.from_numpy(np.array(array, np.float64, order="C"))


def assert_close(actual, expected, scale=1.0):
    """`expected` is in f64. `scale` is the size of the terms that were summed."""
    tolerance = TOLERANCE[actual.dtype.type]
    slack = min(tolerance, TOLERANCE[np.float32]) * scale + 1e-7 * (actual.dtype == np.float16)
    np.testing.assert_allclose(actual.astype(np.float64), np.asarray(expected), rtol=tolerance, atol=slack)
