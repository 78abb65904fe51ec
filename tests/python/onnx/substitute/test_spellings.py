"""Regions that must be found, however they are written."""

import math

import numpy as np
import onnx
import pytest
from onnx_substitution import NORM, SWIGLU, assert_same_results, operators, parsed, substituted

import dlop

ROWS = "float[B, S, 16] x, float[16] w"
HEADS = "float[B, 2, S, 16] x, float[B, 1, S, 16] cos, float[B, 1, S, 16] sin"
WEIGHTS = np.random.default_rng(0).standard_normal((16, 16), np.float32)
NORMS = {
    "division": (NORM, 17),
    "an old opset": (NORM, 11),
    "one node": ("y = RMSNormalization <epsilon = 1e-5> (x, w)", 23),
    "one node with defaults": ("y = RMSNormalization(x, w)", 23),
    "a sum over a length that is read": (
        """
        last = Constant <value = int64[1] {-1}> ()
        eps = Constant <value_float = 1e-5> ()
        power = Constant <value = float[1] {-0.5}> ()
        shape = Shape(x)
        length = Gather(shape, last)
        count = CastLike(length, x)
        total = ReduceSumSquare(x, last)
        mean = Div(total, count)
        sum = Add(eps, mean)
        factor = Pow(sum, power)
        weighted = Mul(w, x)
        y = Mul(factor, weighted)
        """,
        18,
    ),
    "a local function": (
        f'y = local.norm(x, w) --- <domain: "local", opset_import: ["" : 17]>norm (x, w) => (y) {{ {NORM} }}',
        17,
    ),
}


def assert_replaced(model, op, others=(), **options):
    result, report = substituted(model, op)
    assert operators(result) == [op.__name__] or sorted(operators(result)) == sorted(
        [op.__name__, *others]
    ), report
    assert_same_results(model, result, [op._library if hasattr(op, "_library") else op.library], **options)
    return report.sites[0]


@pytest.mark.parametrize("name", NORMS)
def test_a_norm(llm, name):
    body, opset = NORMS[name]
    site = assert_replaced(parsed(body, opset=opset), llm.rms_norm, scale=3e-3)
    assert site.attributes == {"eps": 1e-5}
    assert 0 < site.error < 1e-6


def test_a_layer_norm_node(llm):
    model = parsed("y = LayerNormalization <epsilon = 1e-12> (x, w, b)", f"{ROWS}, float[16] b")
    assert assert_replaced(model, llm.layer_norm).attributes == {"eps": 1e-12}


@pytest.mark.parametrize("dtype", ["float16", "double"])
def test_other_dtypes(llm, dtype):
    rows = f"{dtype}[B, S, 16]"
    assert_replaced(parsed(SWIGLU, f"{rows} u, {rows} x", f"{rows} y"), llm.swiglu, tolerance=2e-3)


def test_halves_that_are_computed_from_a_shape(llm):
    body = """
        zero = Constant <value = int64[1] {0}> ()
        two = Constant <value = int64[1] {2}> ()
        last = Constant <value = int64[1] {3}> ()
        end = Constant <value = int64[1] {9223372036854775807}> ()
        shape = Shape(x)
        width = Gather(shape, last)
        half = Div(width, two)
        first = Slice(x, zero, half, last)
        second = Slice(x, half, end, last)
        negative = Neg(second)
        turned = Concat <axis = -1> (negative, first)
        a = Mul(sin, turned)
        b = Mul(x, cos)
        y = Add(a, b)
    """
    assert_replaced(parsed(body, HEADS, "float[B, 2, S, 16] y"), llm.rope)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_a_rotary_embedding_node_stays_one_unless_it_is_replaced(llm, interleaved):
    inputs = "float[B, 2, S, 16] x, float[80, 8] cos, float[80, 8] sin, int64[B, S] at"
    body = f"y = RotaryEmbedding <interleaved = {interleaved}> (x, cos, sin, at)"
    model = parsed(body, inputs, "float[B, 2, S, 16] y", 23)
    result, report = substituted(model, llm.rope)
    assert report.counts == ({} if interleaved else {"rope": 1})
    assert_same_results(model, result, [llm])
    assert operators(substituted(model, llm.swiglu)[0]) == ["RotaryEmbedding"]


@dlop.elementwise
def gelu(x):
    return x / 2 * (1 + math.erf(x / math.sqrt(2)))


ERF = """
    root = Constant <value = float {1.41421356}> ()
    one = Constant <value = float {1}> ()
    half = Constant <value = float {0.5}> ()
    typed_root = CastLike(root, x)
    typed_one = CastLike(one, x)
    typed_half = CastLike(half, x)
    scaled = Div(x, typed_root)
    error = Erf(scaled)
    shifted = Add(error, typed_one)
    product = Mul(x, shifted)
    y = Mul(product, typed_half)
"""


@pytest.mark.parametrize(("body", "dtype"), [("y = Gelu(x)", "float"), (ERF, "float"), (ERF, "float16")])
def test_a_generated_function(body, dtype):
    model = parsed(body, f"{dtype}[B, S, 16] x", f"{dtype}[B, S, 16] y", 20)
    assert_replaced(model, gelu, tolerance=1e-5 if dtype == "float" else 2e-3)


def test_the_tanh_form_of_gelu_is_another_function():
    model = parsed('y = Gelu <approximate = "tanh"> (x)', "float[B, S, 16] x", opset=20)
    assert substituted(model, gelu)[1].counts == {}


@pytest.mark.parametrize(
    ("product", "rows", "others"),
    [
        ("p = MatMul(x, m) q = Add(w, p)", "float[B, S, 16]", []),
        ("q = Gemm <transB = 1> (x, m, w)", "float[B, 16]", ["Transpose"]),
    ],
)
def test_an_opaque_op_with_a_kink(plugin, product, rows, others):
    model = parsed(f"{product} y = Relu(q)", f"{rows} x, float[16] w", f"{rows} y", m=WEIGHTS)
    assert_replaced(model, plugin("gemm_relu").gemm_relu, others)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_fused_loss(llm, reduction):
    body = f"""
        rows = Constant <value = int64[2] {{-1, 16}}> ()
        flat = Constant <value = int64[1] {{-1}}> ()
        logits = MatMul(x, m)
        z = Reshape(logits, rows)
        labels = Reshape(given, flat)
        y = SoftmaxCrossEntropyLoss <ignore_index = 3, reduction = "{reduction}"> (z, labels)
    """
    result = "float[N] y" if reduction == "none" else "float y"
    model = parsed(body, "float[B, S, 16] x, int64[B, S] given", result, m=WEIGHTS)
    result, report = substituted(model, llm)
    assert [(site.op, site.attributes) for site in report.sites] == [("linear_cross_entropy", {"ignore": 3})]
    assert "MatMul" not in operators(result)
    assert_same_results(model, result, [llm])


def test_an_intermediate_value_whose_shape_is_read_is_not_kept(llm):
    model = parsed(f"{NORM} shape = Shape(unit)", outputs="float[B, S, 16] y, int64[3] shape")
    assert_replaced(model, llm.rms_norm, ["Shape"])


def test_the_model_that_is_given_stays_as_it_was(llm):
    model = parsed(NORM, "float[B, S, 16] x", w=WEIGHTS[0])
    before = model.SerializeToString()
    result, _ = substituted(model, llm)
    assert model.SerializeToString() == before
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert onnx.numpy_helper.to_array(result.graph.initializer[0]).tolist() == WEIGHTS[0].tolist()


def test_a_second_substitution_adds_to_the_first(llm):
    body = NORM.replace("y =", "u =") + SWIGLU
    once, _ = substituted(model := parsed(body), llm.rms_norm)
    twice, _ = substituted(once, llm)
    assert operators(twice) == ["rms_norm", "swiglu"]
    assert_same_results(model, twice, [llm])
