import ml_dtypes
import numpy as np
import pytest

import dlop

BUILT_IN = ["?", "i1", "i2", "i4", "i8", "q", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]


def packed_field(values):
    records = np.zeros(len(values), [("pad", "u1"), ("x", "f4")])
    records["x"] = values
    return records["x"]


def unaligned(values):
    array = np.zeros(4 * len(values) + 1, np.uint8)[1:].view(np.float32)
    array[:] = values
    return array


def swapped(values):
    return np.array(values, np.dtype("f4").newbyteorder())


@pytest.mark.parametrize(
    "dtype", [*BUILT_IN, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
)
def test_every_dtype_passes_without_a_copy(bindings, dtype):
    x = np.array([0, 1, 3]).astype(dtype)
    y = bindings.copy(x)
    assert (type(y), y.dtype, y.tobytes()) == (np.ndarray, x.dtype, x.tobytes())
    assert bindings.address(x) == x.ctypes.data


@pytest.mark.parametrize("dtype", [object, "U1", np.longdouble, "M8[s]", "V2", ml_dtypes.float8_e4m3fnuz])
def test_other_dtypes_are_refused(bindings, dtype):
    with pytest.raises(dlop.ArgumentError, match="copy: 'x' must have one of the dtypes"):
        bindings.copy(np.zeros(1, dtype))


def test_layouts(basics, plugin):
    columns = np.arange(1, 7, dtype="f").reshape(2, 3).T
    assert basics.square(columns).tolist() == [[1, 16], [4, 25], [9, 36]]
    assert basics.square.vjp(columns / 2, columns).tolist() == [[1, 16], [4, 25], [9, 36]]
    assert plugin("gemm_relu").gemm_relu(columns, np.eye(2, dtype="f")).tolist() == columns.tolist()
    assert basics.square(np.array([1.0, 2, 3])[::-1]).tolist() == [9, 4, 1]
    assert basics.square(np.broadcast_to(2.0, 2)).tolist() == [4, 4]
    assert basics.square(np.float32(3)).tolist() == 9
    assert basics.square(np.empty((0, 3))).shape == (0, 3)


def test_an_output_off_a_vector_boundary_leaves_its_neighbours(bindings):
    memory = np.zeros(32, np.float16)
    bindings.copy(np.full(19, 4, np.float16)[1:18], out=memory[1:18])
    assert memory.tolist() == [0] + [4] * 17 + [0] * 14


@pytest.mark.parametrize("make", [packed_field, unaligned, swapped])
def test_awkward_memory_is_read_but_not_written(basics, make):
    x = make([1, 2, 3])
    assert basics.square(x).tolist() == [1, 4, 9]
    with pytest.raises(dlop.ArgumentError, match="'out' is written by the op, so it must be aligned"):
        basics.square(x, out=x)
    assert x.tolist() == [1, 2, 3]


def test_read_only_memory_is_not_written(bindings):
    x = np.frombuffer(b"\1", np.uint8)
    with pytest.raises(dlop.ArgumentError, match=r"increment: 'x' .*read-only"):
        bindings.increment(x)
    with pytest.raises(dlop.ArgumentError, match="got a NumPy scalar"):
        bindings.increment(np.uint8(1))
    assert x == 1
    assert not bindings.reshape(x, [1, 1]).flags.writeable


def test_subclasses(basics, tmp_path):
    mapped = np.memmap(tmp_path / "x", "f", "w+", shape=2)
    assert basics.square(np.full(2, 3, "f"), out=mapped) is mapped
    assert basics.square(mapped).tolist() == [81, 81]
    with pytest.raises(dlop.ArgumentError, match="'x' is a masked array"):
        basics.square(np.ma.array([1.0], mask=[True]))
    metres = type("Metres", (np.ndarray,), {"__array_ufunc__": None})
    with pytest.raises(dlop.ArgumentError, match="'x' is a Metres"):
        basics.square(np.ones(1).view(metres))


def test_too_many_dimensions(basics):
    with pytest.raises(dlop.ArgumentError, match="'x' must have at most 32 dimensions; got 33"):
        basics.square(np.ones([1] * 33))


def test_overlap(basics):
    x = np.array([1.0, 2, 3])
    basics.square(x[:2], out=x[1:])
    assert x.tolist() == [1, 1, 4]
    cell = np.array([2.0])
    repeated = np.lib.stride_tricks.as_strided(cell, (3,), (0,))
    with pytest.raises(dlop.ArgumentError, match="square: "):
        basics.square(repeated, out=repeated)
    assert cell == 2


def test_data_dependent_shapes(basics):
    assert basics.nonzero(np.array([0.0, 5, 0, 7])).tolist() == [1, 3]
    assert basics.nonzero(np.zeros(4)).shape == (0,)


@pytest.mark.full
def test_more_elements_than_an_int32_counts(bindings):
    x = np.zeros(2**31 + 1, np.uint8)
    x[-1] = 4
    bindings.increment(x)
    assert (x[0], x[-1]) == (1, 5)
