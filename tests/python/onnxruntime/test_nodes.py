"""Ops as custom nodes of an ONNX Runtime session."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import philox_reference
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto
from onnx.helper import make_node
from packaging.version import Version

import dlop

X = np.arange(6, dtype=np.float32).reshape(2, 3)
F32 = np.float32


def node(name, inputs, outputs=("y",), **attributes):
    domain, op = name.split(".")
    return make_node(op, inputs, outputs, domain=domain, **attributes)


@pytest.mark.parametrize("x", [X, X.astype(np.float64), F32(3), np.zeros((0, 3), F32)], ids=np.shape)
def test_square(run, x):
    assert_array_equal(run("basics.square", x)[0], x * x, strict=True)


@pytest.mark.parametrize("dtype", [np.dtype(code) for code in "?bhilBHILe"], ids=str)
def test_every_dtype(run, dtype):
    x = np.array([0, 1, 3]).astype(dtype)
    assert_array_equal(run("authoring.reverse", x)[0], x[::-1], strict=True)


def test_optional_tensors(run):
    assert_array_equal(run("authoring.affine", X[1]), [2 * X[1]])
    assert_array_equal(run("authoring.affine", X[1], None, outputs=["y", "copy"]), [2 * X[1], X[1]])
    assert_array_equal(run("authoring.affine", X[1], X[0], outputs=["y", ""]), [2 * X[1] + X[0]])
    assert_array_equal(run("authoring.affine", X[1], outputs=["", "copy"]), [X[1]])


def test_a_node_leaves_out_an_output_that_is_not_optional(run):
    x = np.array([7, 7, 8], np.int32)
    assert run("authoring.runs", x, outputs=["y", ""])[0].tolist() == [7, 8]
    if Version(onnxruntime.__version__) >= Version("1.28"):
        assert run("authoring.runs", x)[0].tolist() == [7, 8]
    else:
        with pytest.raises(Exception, match=r"authoring::runs.* has output size 1 not in range \[min=2"):
            run("authoring.runs", x)


def test_a_node_leaves_out_variadic_outputs(run):
    assert run("authoring.scale_each", F32(2), X[0], X[1], outputs=["count"]) == [2]
    assert run("authoring.scale_each", F32(2), X[0], X[1], outputs=["", "y"])[0].tolist() == [0, 2, 4]


def test_a_later_output_gets_its_shape(model, session):
    graph = model([node("fusing.split", "x", ["", "y"])], {"x": (F32, ["n", 3])})
    (output,) = session(graph).get_outputs()
    assert (output.type, output.shape) == ("tensor(int64)", ["n", 3])


def test_variadic_saved_and_viewed_tensors(run):
    results = run("authoring.scale_each", F32(2), X[0], X.ravel(), outputs=["count", "a", "b"])
    assert [y.tolist() for y in results] == [2, [0, 2, 4], [0, 2, 4, 6, 8, 10]]
    assert run("bindings.split", F32(3), outputs=["up", "down"]) == [4, 2]
    assert_array_equal(run("bindings.reshape", X, shape=[3, 2])[0], X.reshape(3, 2))
    assert_array_equal(run("sparse.transpose", X)[0], X.T)


def test_data_dependent_sizes(model, session, run):
    nonzero = session(model([node("basics.nonzero", ["x"])], {"x": (F32, [4])}))
    for x, expected in ([0, 5, 0, 7], [1, 3]), ([0] * 4, []), ([1] * 4, [0, 1, 2, 3]):
        assert nonzero.run(None, {"x": np.array(x, F32)})[0].tolist() == expected
    assert run("authoring.runs", np.array([7, 7, 8], np.int32), outputs=["", "y"])[0].tolist() == [2, 1]


def test_every_kind_of_attribute(run):
    assert run("bindings.attributes", i=1)[0].tolist() == [1, 0.5, 0, 3, 32, 3, 0, 0, 0]
    (typed,) = run(
        "bindings.attributes",
        **{"i": -(2**40), "f": 0.1, "b": 1, "s": "é", "d": TensorProto.BFLOAT16, "ints": [1, 2, 3]},
        **{"floats": [0.3], "bools": [1, 1], "strs": "\0ab\0"},
    )
    assert typed.tolist() == [-(2**40), 0.1, 1, 2, 16, 6, 0.3, 2, 2]
    (spelt,) = run("bindings.attributes", i=0, f=repr(1 / 3), d="f64", ints="", floats=[1, 2])
    assert spelt.tolist() == [0, 1 / 3, 0, 3, 64, 0, 3, 0, 0]


def test_one_session_takes_many_shapes_and_threads(model, session):
    nodes = [node("gemm_relu.gemm_relu", ["x", "w"], ["t"]), node("basics.square", ["t"])]
    layer = session(model(nodes, {"x": (F32, ["n", 3])}, constants={"w": X.T}), threads=2)

    def works(rows):
        x = np.full((rows * 37 % 500, 3), rows, F32)
        return np.allclose(layer.run(None, {"x": x})[0], (x @ X.T) ** 2)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(works, range(400)))


def test_a_hint_reuses_a_dead_buffer_and_spares_a_live_one(model, session):
    nodes = [
        make_node("Neg", ["x"], ["t"]),
        node("basics.square", ["t"], ["v"]),
        make_node("Add", ["t", "v"], ["y"]),
    ]
    assert_array_equal(session(model(nodes, {"x": (F32, [2, 3])})).run(None, {"x": X})[0], X * X - X)

    nodes = [
        make_node("Neg", ["x"], ["t"]),
        node("graphs.in_place", ["t"], ["u"]),
        make_node("Neg", ["u"], ["y"]),
    ]
    assert session(model(nodes, {"x": (F32, ["n"])})).run(None, {"x": X[0]})[0].tolist() == [-1] * 3


def test_constant_weights_are_vouched_for(model, session):
    def vouched(**graph):
        nodes = [node("graphs.vouched", ["w"])]
        return session(model(nodes, **graph)).run(None, dict.fromkeys(graph["inputs"], X[0]))[0]

    assert vouched(inputs={}, constants={"w": X[0]}) == 1
    assert vouched(inputs={"w": (F32, [3])}) == 0


def test_each_node_has_its_own_state(model, session):
    nodes = [node("graphs.runs_so_far", [x], [f"{x} runs"]) for x in "ab"]
    made = session(model(nodes, dict.fromkeys("ab", (F32, [3])), ["a runs", "b runs"]))
    assert [made.run(None, {"a": X[0], "b": X[1]}) for _ in range(2)] == [[1, 1], [2, 2]]


def test_concurrent_runs_never_repeat_random_numbers(model, session):
    made = session(model([node("dropout.uniform", "x", key=3)], {"x": (F32, ["n"])}))
    feed = {"x": np.zeros(300_000, F32)}
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: made.run(None, feed)[0][:4].tobytes(), range(60)))) == 60


def test_intgemm(model, session):
    random = np.random.default_rng(0)
    w = random.integers(-128, 128, (40, 24), np.int8)
    product = session(
        model([node("intgemm.intgemm", ["a", "w"])], {"a": (np.int8, ["m", 40])}, constants={"w": w})
    )
    for rows in 1, 5:
        a = random.integers(-128, 128, (rows, 40), np.int8)
        assert_array_equal(product.run(None, {"a": a})[0], a.astype(np.int32) @ w, strict=True)


def test_parallel_for_runs_on_the_sessions_threads(model, session):
    graph = model([node("graphs.thread_ids", ["x"])], {"x": (F32, [4])})
    before = set(Path("/proc/self/task").iterdir())
    sessions = {threads: session(graph, threads) for threads in (1, 3)}
    pool = {int(task.name) for task in set(Path("/proc/self/task").iterdir()) - before}
    alone, shared = (set(each.run(None, {"x": np.zeros(4, F32)})[0].tolist()) for each in sessions.values())
    assert len(alone) == 1
    assert shared - alone
    assert shared - alone <= pool


def test_gemm_and_conv_start_no_threads_beside_the_sessions(model, session):
    nodes = [node("conv_relu.conv_relu", ["x", "w"], ["t"]), node("gemm_relu.gemm_relu", ["t", "b"])]
    constants = {"w": np.ones((64, 64, 1, 1), F32), "b": np.ones((64, 128), F32)}
    layers = session(model(nodes, {"x": (F32, [2, 64, 64, 64])}, constants=constants), threads=3)

    def run_layers():
        before = set(Path("/proc/self/task").iterdir())
        assert (layers.run(None, {"x": np.ones((2, 64, 64, 64), F32)})[0] == 64 * 64).all()
        return set(Path("/proc/self/task").iterdir()) - before

    # OpenMP would start a team for a new thread.
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run_layers).result() == set()


def test_random_ops(model, session):
    def draws(**attributes):
        nodes = [node("dropout.uniform", ["like"], [name], **attributes) for name in "ab"]
        made = session(model(nodes, {}, ["a", "b"], constants={"like": np.zeros(5, F32)}))
        return np.array([made.run(None, {}) for _ in range(2)])

    assert len(np.unique([draws(), draws()])) == 40
    expected = [philox_reference.uniform(philox_reference.bits(7, offset, 0, 5)) for offset in (8, 12)]
    assert_array_equal(draws(key=[7, 8])[:, 0], expected)
    assert_array_equal(draws(key=7), draws(key=[7, 0]))


@pytest.mark.parametrize(
    ("call", "inputs", "dtype", "shape"),
    [
        (node("basics.square", "x"), [(np.float64, ["n", 3])], "double", ["n", 3]),
        (node("basics.add", "xw"), [(F32, ["n", 1, "k"]), (F32, [4, 5])], "float", ["n", 4, 5]),
        (node("basics.add", "xw"), [(F32, ["n", "k"]), (F32, ["m", "k"])], "float", [..., "k"]),
        (node("basics.nonzero", "x"), [(F32, [4])], "int64", [...]),
        (
            node("gemm_relu.gemm_relu", ["x", "w", ""]),
            [(F32, ["b", 2, 3]), (F32, [3, 7])],
            "float",
            ["b", 2, 7],
        ),
        (node("graphs.take", "xw"), [(F32, None), (np.int64, ["m"])], "float", ["m"]),
        (node("authoring.cast", "x", to="f16"), [(F32, ["n"])], "float16", ["n"]),
        (node("authoring.cast", "x", to="f16"), [(F32, [])], "float16", []),
        (node("authoring.tiled_zeros", "x", times=[2, 1]), [(np.int8, [3, "n"])], "int8", [6, "n"]),
        (node("bindings.pairs", "x"), [(F32, ["n"])], "float", ["((n + 1) // 2)"]),
        (
            node("conv_relu.conv_relu", "xw", stride=2, padding=1),
            [(F32, ["n", 3, 9, 8]), (F32, [4, 3, 3, 3])],
            "float",
            ["n", 4, 5, 4],
        ),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_shape_inference(model, session, call, inputs, dtype, shape):
    (output,) = session(model([call], dict(zip("xw", inputs, strict=False)))).get_outputs()
    assert output.type == f"tensor({dtype})"
    assert [... if str(size).startswith("dlop_unknown") else size for size in output.shape] == shape


@pytest.mark.parametrize("declared", [[None, None], [["n"], ["m"]], [[None], [None]]], ids=str)
def test_inference_says_nothing_that_a_run_disproves(model, session, declared):
    nodes = [node("basics.add", "ab", ["t"]), node("basics.square", "t", ["u"]), make_node("Shape", "u", "y")]
    made = session(model(nodes, {"a": (F32, declared[0]), "b": (F32, declared[1])}))
    assert made.run(None, {"a": X[0, :1], "b": X[1]})[0].tolist() == [3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run("basics.square", np.arange(3)), "square: 'x' must"),
        (lambda run: run("gemm_relu.gemm_relu", X, X), "gemm_relu: 'b' must be f32[K=3, N]"),
        (lambda run: run("gemm_relu.gemm_relu", X), "gemm_relu: the input 'b' is missing"),
        (lambda run: run("bindings.copy", np.array(["a"], object)), "copy: 'x' "),
        (lambda run: run("sparse.spmm", X, X.T), "spmm: ONNX Runtime cannot run it, since 'a' is sparse"),
        (lambda run: run("bindings.fill", F32(1)), "fill: attribute 'n' is missing"),
        (lambda run: run("bindings.fill", F32(1), n=2.5), "fill: attribute 'n' must be int"),
        (lambda run: run("bindings.fill", F32(1), n="two"), "fill: 'n' must be an int; got \"two\""),
        (lambda run: run("authoring.cast", X, to="float"), "cast: 'to' must name a dtype"),
        (
            lambda run: run("bindings.attributes", i=1, strs=["a"]),
            "attributes: ONNX Runtime cannot pass 'strs' on",
        ),
        (lambda run: run("dropout.uniform", X, key=[1, 2]), "uniform: 'key' must be an int, or a list"),
        (lambda run: run("authoring.misbehave", X[0], how="dtype"), "misbehave: "),
    ],
)
def test_errors_name_the_op_and_the_reason(run, call, message):
    with pytest.raises(Exception, match=re.escape(message)):
        call(run)


def test_a_wrong_guess_at_an_unknown_rank_is_an_error(model, session):
    made = session(model([node("authoring.cast", "x", to="f64")], {"x": (F32, None)}))
    with pytest.raises(Exception, match="cast: 'y' has 2 dimensions, but ONNX Runtime takes it to have none"):
        made.run(None, {"x": X})


def test_a_session_works_after_an_error(model, session):
    layer = session(
        model([node("gemm_relu.gemm_relu", "xw")], {"x": (F32, [None, None])}, constants={"w": X})
    )
    for _ in range(2):
        with pytest.raises(Exception, match="gemm_relu: 'b' must be"):
            layer.run(None, {"x": X})
        assert_array_equal(layer.run(None, {"x": X.T})[0], X.T @ X)


def test_registering(model, basics, tmp_path):
    folder = tmp_path / "é, two:parts"
    folder.mkdir()
    source = Path(__file__).parents[3] / "examples/basics/basics.c"
    (folder / "copied.c").write_text(source.read_text().replace('"basics"', '"copied"'))
    first = dlop.library.compile(folder / "copied.c")
    options = onnxruntime.SessionOptions()
    for library in basics, first, basics, first:
        dlop.onnxruntime.register(library, options)
    graph = model([node("basics.square", "x", "t"), node("copied.square", "t")], {"x": (F32, [2, 3])})
    for _ in range(2):
        assert_array_equal(
            onnxruntime.InferenceSession(graph.SerializeToString(), options).run(None, {"x": X})[0], X**4
        )

    (folder / "copied.c").write_text((folder / "copied.c").read_text() + "\nint edited;\n")
    with pytest.raises(dlop.Error, match="'session_options' already has the domain 'copied'"):
        dlop.onnxruntime.register(dlop.library.compile(folder / "copied.c"), options)
    with pytest.raises(
        dlop.Error, match=r"'session_options' must be an onnxruntime\.SessionOptions; got dict"
    ):
        dlop.onnxruntime.register(basics, {})


def test_cuda(model, session):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("ONNX Runtime has no GPU")
    nodes = [make_node("Neg", "x", "t"), node("gemm_relu.gemm_relu", "tw", "u"), make_node("Neg", "u", "y")]
    layer = session(
        model(nodes, {"x": (F32, [2, 3])}, constants={"w": -X.T}), providers=["CUDAExecutionProvider"]
    )
    assert_allclose(layer.run(None, {"x": X})[0], -X @ X.T)
