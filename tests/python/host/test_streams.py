"""What the host does for a call on a device: streams, the current device, workspace, graphs and layout."""

import numpy as np
import pytest
from devices.arrays import Csr
from helper_requests import BF16

import dlop


@pytest.fixture
def ops(runtime):
    return runtime.plugin("kernels")


def csr(runtime, values, indices, indptr, shape):
    return Csr([runtime.array(values), *(runtime.array(part, np.int32) for part in (indices, indptr))], shape)


def test_an_op_runs_in_its_streams_order(runtime, ops):
    with runtime.on(runtime.new_stream()):
        x = runtime.array([0])
        ops.square(x)
        with runtime.busy():
            y = ops.square(x.set([3]))
        assert y.tolist() == [9]


def test_a_reversed_view_as_cupy_exports_it(runtime, ops):
    x = runtime.array([1, 2, 3]).view([3], [(1 << 64) - 4], offset=8)
    assert ops.square(x).tolist() == [9, 4, 1]


def test_a_constant_stays_on_its_arrays_device(runtime, ops):
    last = runtime.count - 1
    with runtime.current_device(0):
        y = ops.square(dlop.Constant(runtime.array([3], index=last)))
    assert (y.memory.index, y.tolist()) == (last, [9])


def test_dense_ops_never_wait(runtime, ops):
    layer, dropout = runtime.plugin("gemm_relu").gemm_relu, runtime.plugin("dropout").dropout
    x = runtime.array([[1, 2], [3, 4]])

    def work():
        flipped = x.view((2, 2), (4, 8))
        results = ops.square(flipped), ops.fourth_power(x.view((4,))), layer(x, x), dropout(x, p=0)
        return *results, layer.vjp(x, x, None, x)[0]

    work()
    with runtime.busy():
        results = work()
    assert [y.tolist() for y in results] == [
        [[1, 9], [4, 16]], [1, 16, 81, 256], [[7, 10], [15, 22]], [[1, 2], [3, 4]], [[5, 11], [11, 25]]
    ]  # fmt: skip


def test_a_broadcast_inputs_gradient_is_summed(runtime, ops):
    x = runtime.array([[1, 2], [3, 4]])
    grad_x, grad_by = ops.scale.vjp(x, runtime.array([10, 100]), x)
    assert (grad_x.tolist(), grad_by.tolist()) == ([[10, 200], [30, 400]], [10, 20])


def test_the_tensors_device_is_current_only_during_the_call(runtime, ops):
    last = runtime.count - 1
    x = runtime.array([3], index=last)
    with runtime.current_device(0):
        y = ops.square_slowly(x, floats=5)
        with pytest.raises(dlop.Error, match="give_up: gave up"):
            ops.give_up(x)
        assert runtime.current_index() == 0
    assert (y.memory.index, y.tolist()) == (last, [9])


def test_tensors_on_two_devices_are_refused(runtime, ops):
    y = runtime.array([7])
    with pytest.raises(dlop.ArgumentError, match=rf"scale: 'by' must be on {runtime.name}:0.*got cpu"):
        ops.scale(runtime.array([1]), np.float32([1]), out=y)
    assert y.tolist() == [7]


def test_an_op_with_no_kernel_for_the_device(runtime, basics):
    with pytest.raises(dlop.Error, match=f"square: its tensors must be on cpu.*got {runtime.name}:0"):
        basics.square(runtime.array([1]))


def test_workspace_comes_from_the_arrays_library(runtime, ops):
    x, y = runtime.array([3]), runtime.array([0])
    before = runtime.arrays_made
    ops.square_slowly(x, floats=1000, out=y)
    assert (runtime.arrays_made - before, y.tolist()) == (1, [9])


def test_a_data_dependent_size(runtime, ops):
    x = runtime.array([5, 6, 7])
    assert [ops.head(x, runtime.array([n], np.int64)).tolist() for n in (2, 0)] == [[5, 6], []]


def test_a_graph_reads_its_input_at_replay(runtime, ops):
    x = runtime.array([2])
    with runtime.capture() as graph:
        y = ops.square(x)
    x.set([3])
    graph.replay()
    assert y.tolist() == [9]


def test_a_graph_keeps_its_workspace(runtime, ops):
    x = runtime.array([2])
    with runtime.capture() as graph:
        y = ops.square_slowly(x, floats=256)
    assert ops.square_slowly(x, floats=16 << 20).tolist() == [4]
    for value in (3, 5):
        x.set([value])
        graph.replay()
        assert y.tolist() == [value**2]


def test_helpers_are_planned_and_run_under_capture(runtime):
    gemm, conv = runtime.plugin("gemm_relu").gemm_relu, runtime.plugin("conv_relu").conv_relu
    x = runtime.array(np.zeros((3, 3)))
    with runtime.capture() as graph:
        results = gemm(x, x), conv(x.view((1, 1, 3, 3)), x.view((1, 1, 3, 3)))
    x.set(np.eye(3) * 2)
    graph.replay()
    assert [y.tolist() for y in results] == [(np.eye(3) * 4).tolist(), [[[[12]]]]]


def test_replays_draw_from_the_generator(runtime):
    dropout, x = runtime.plugin("dropout").dropout, runtime.array(np.ones(1000))
    dlop.seed(5)
    eager = [dropout(x).tolist() for _ in range(3)]
    with runtime.capture() as graph:
        y = dropout(x)

    def replay():
        graph.replay()
        return y.tolist()

    assert replay() != replay()
    dlop.seed(5)
    assert [replay(), dropout(x).tolist(), replay()] == eager


def test_a_given_key_is_captured_as_it_is(runtime):
    uniform, x, key = runtime.plugin("dropout").uniform, runtime.array(np.ones(9)), dlop.random.Key(1)
    with runtime.capture() as graph:
        y = uniform(x, key=key)
    graph.replay()
    assert y.tolist() == uniform(x, key=key).tolist()


def test_ops_that_wait_are_refused_and_the_capture_goes_on(runtime, ops):
    spmm = runtime.plugin("sparse").spmm
    x, count = runtime.array([3]), runtime.array([1], np.int64)
    a = csr(runtime, [2], [0], [0, 1], (1, 1))
    validated = dlop.Constant(a)
    with runtime.capture() as graph:
        for op, arguments, why in [
            (ops.head, (x, count), "the size of an output depends on the data"),
            (ops.peek, (x,), "its kernel waits"),
            (ops.peek_unannounced, (x,), "its kernel waits"),
            (spmm, (a, x.view((1, 1))), "validating sparse indices waits"),
        ]:
            with pytest.raises(
                dlop.Error, match=f"^{op.__name__}: it cannot be captured in a graph, since {why}"
            ):
                op(*arguments)
        y = spmm(validated, x.view((1, 1)))
    graph.replay()
    assert y.tolist() == [[6]]


@pytest.mark.parametrize(
    ("indices", "indptr", "message"),
    [
        ([0, 2, 5], [0, 1, 3], r"got indices\[1\] = 2"),
        ([0, 0, -1], [0, 1, 3], r"got indices\[2\] = -1"),
        ([0, 0, 0], [1, 1, 3], r"got indptr\[0\] = 1"),
        ([0, 0, 0], [0, 4, 3], r"got indptr\[1\] = 4"),
        ([0, 0, 0], [0, 1, 2], r"got indptr\[2\] = 2"),
    ],
)
def test_the_first_bad_index_is_named(runtime, indices, indptr, message):
    with pytest.raises(dlop.ArgumentError, match=message):
        runtime.plugin("sparse").transpose(csr(runtime, [1, 1, 1], indices, indptr, (2, 2)))


def test_layouts(runtime, ops):
    x = runtime.array([1, 2, 3, 4, 5, 6])
    columns = x.view((3, 2), (4, 12))
    assert ops.square(columns).tolist() == [[1, 16], [4, 25], [9, 36]]
    assert ops.square.vjp(runtime.array(np.ones((3, 2))), columns).tolist() == [[2, 8], [4, 10], [6, 12]]
    assert ops.square(x.view((3,), (-4,), offset=8)).tolist() == [9, 4, 1]
    assert ops.square(x.view((2,), offset=4)).tolist() == [4, 9]
    assert ops.square(x.view((), offset=8)).tolist() == 9
    assert ops.square(runtime.empty((0, 3), np.float32)).shape == (0, 3)
    ops.square(x.view((3,), (8,)), out=x.view((3,), (-8,), offset=20))
    assert x.tolist() == [1, 25, 3, 9, 5, 1]


@pytest.mark.parametrize(("source", "target"), [(2, 0), (0, 2)])
def test_two_bytes_off_a_boundary(runtime, ops, source, target):
    x, y = runtime.array([2] * 19, np.float16), runtime.array([7] * 19, np.float16)
    ops.square(x.view((17,), offset=source), out=y.view((17,), offset=target))
    assert y.tolist() == [7] * (target // 2) + [4] * 17 + [7] * (2 - target // 2)


def test_dtypes_keep_their_bits(runtime, ops):
    for dtype, given, expected in [(BF16, 0x4040, 0x4110), (np.float16, 0x4200, 0x4880)]:
        x = runtime.array(np.uint16([given]).view(dtype), dtype)
        assert ops.square(x).get().view(np.uint16) == expected
    assert ops.same(runtime.array([True, False], bool)).get().dtype == bool


def test_tf32_only_when_asked(runtime):
    gemm = runtime.plugin("gemm_relu").gemm_relu
    a, b = runtime.array(np.full((256, 256), 1 + 2**-20)), runtime.array(np.eye(256))
    results = [gemm(a, b).get().max()]
    dlop.cuda.set_tf32(True)
    try:
        results.append(gemm(a, b).get().max())
    finally:
        dlop.cuda.set_tf32(False)
    assert [*results, gemm(a, b).get().max()] == [1 + 2**-20, 1, 1 + 2**-20]
