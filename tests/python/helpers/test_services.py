"""An embedder's replacement for a helper, installed through host.h."""

import ctypes as c
from pathlib import Path

import numpy as np
import pytest
from helper_requests import Gemm, Tensor, gemm_request, tensor

import dlop

OK, FAILED, UNSUPPORTED = 0, 1, 3
GemmService = c.CFUNCTYPE(c.c_int32, c.c_void_p, c.c_void_p, c.POINTER(Gemm))


def sized(*fields):
    """The first fields of a size-prefixed struct, each with its value."""
    layout = [("size", c.c_size_t), *((f"field{i}", type(value)) for i, value in enumerate(fields))]
    struct = type("Sized", (c.Structure,), {"_fields_": layout})
    return struct(c.sizeof(struct), *fields)


class IntAttr(c.Structure):
    _fields_ = [("name", c.c_char_p), ("type", c.c_int32), ("count", c.c_int32), ("value", c.c_int64)]


@pytest.fixture(scope="module")
def gemm_with(plugin):
    """Runs a gemm in a context that has `service`, and gives the error's message, if there is one."""
    host = c.CDLL(str(Path(dlop.__file__).parent / "lib/libdlop.so.1"))
    host.dlop_run.restype = c.c_void_p
    host.dlop_error_message.restype = c.c_char_p
    plugin("helpers")
    op = c.c_void_p()
    assert not host.dlop_find_op(None, b"helpers.gemm", c.byref(op))

    def run(service, *operands):
        request = gemm_request(*operands)
        callback = GemmService(lambda _user, _resource, given: service(given.contents))
        context, call = c.c_void_p(), c.c_void_p()
        assert not host.dlop_context_create(c.byref(sized(*[c.c_void_p()] * 4, callback)), c.byref(context))
        address = IntAttr(None, 1, 0, c.addressof(request))
        assert not host.dlop_bind(context, op, c.byref(address), 1, c.byref(call))
        dummy = tensor(np.zeros(1, np.float32))
        on = sized(dummy, *[c.c_uint64()] * 6)
        inputs = c.pointer(c.pointer(on))
        error = c.c_void_p(
            host.dlop_run(call, c.byref(sized(inputs, c.c_void_p(), c.c_int32(1), *[c.c_uint64()] * 5)))
        )
        message = host.dlop_error_message(error).decode() if error else None
        host.dlop_error_free(error)
        host.dlop_bound_call_free(call)
        host.dlop_context_free(context)
        return message

    return run


def ones(*shape):
    return np.ones(shape, np.float32)


def layout(operand: Tensor):
    return operand.shape[: operand.ndim], operand.strides[1 : operand.ndim]


@pytest.mark.parametrize(
    ("a", "b", "out", "seen_a", "seen_b"),
    [
        (ones(2, 3), ones(4, 3).T, ones(2, 4), ([1, 2, 3], [3, 1]), ([1, 3, 4], [1, 3])),
        (ones(5, 6, 2, 3), ones(3, 4), ones(5, 6, 2, 4), ([1, 60, 3], [3, 1]), ([1, 3, 4], [4, 1])),
        (ones(5, 6, 2, 3), ones(5, 1, 3, 4), ones(5, 6, 2, 4), ([5, 12, 3], [3, 1]), ([5, 3, 4], [4, 1])),
        (ones(5, 3, 2).mT, ones(5, 3, 4), ones(2, 4), ([1, 2, 15], [1, 2]), ([1, 15, 4], [4, 1])),
    ],
    ids=["transposed", "batch joins M", "inner batch joins M", "summed batch joins K"],
)
def test_it_gets_one_folded_request_with_nothing_staged(gemm_with, a, b, out, seen_a, seen_b):
    seen = []

    def service(request):
        seen.extend((x.contents.data, layout(x.contents)) for x in (request.a, request.b))
        return OK

    assert gemm_with(service, a, b, out) is None
    assert seen == [(a.ctypes.data, seen_a), (b.ctypes.data, seen_b)]
    assert (out == 1).all()


def test_unsupported_passes_the_request_on(gemm_with):
    out = ones(2, 4)
    assert gemm_with(lambda _: UNSUPPORTED, ones(2, 3), ones(3, 4), out) is None
    assert (out == 3).all()


def test_another_failure_fails_the_call(gemm_with):
    out = ones(2, 4)
    assert "gemm" in gemm_with(lambda _: FAILED, ones(2, 3), ones(3, 4), out).removeprefix("gemm")
    assert (out == 1).all()
