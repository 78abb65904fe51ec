"""Small ONNX models from text, and what a substitution makes of a model."""

import collections

import numpy as np
import onnx
from kv_cache.oracle import session

import dlop.onnx

NORM = """
    two = Constant <value = float {2}> ()
    eps = Constant <value = float {1e-5}> ()
    square = Pow(x, two)
    mean = ReduceMean <axes = [-1]> (square)
    sum = Add(mean, eps)
    root = Sqrt(sum)
    unit = Div(x, root)
    y = Mul(unit, w)
"""
SWIGLU = """
    gate = Sigmoid(x)
    silu = Mul(x, gate)
    y = Mul(silu, u)
"""


def parsed(body, inputs="float[B, S, 16] x, float[16] w", outputs="float[B, S, 16] y", opset=17, **weights):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    body, _, functions = body.partition("---")
    model = onnx.parser.parse_model(f"{header} model ({inputs}) => ({outputs}) {{ {body} }} {functions}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in weights.items())
    return model


def substituted(model, ops, **options):
    reports = []
    result = dlop.onnx.substitute(model, ops, report=reports.append, **options)
    onnx.checker.check_model(result)
    assert plugin_nodes(result) - plugin_nodes(model) == reports[0].counts
    return result, reports[0]


def plugin_nodes(model):
    return collections.Counter(node.op_type for node in model.graph.node if node.domain not in ("", "local"))


def operators(model):
    return [node.op_type for node in model.graph.node if node.op_type != "Constant"]


def random_inputs(model, scale=1, **sizes):
    random, feeds = np.random.default_rng(1), {}
    for value in model.graph.input:
        kind = value.type.tensor_type
        shape = [dim.dim_value or ({"B": 5, "S": 33} | sizes)[dim.dim_param] for dim in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        drawn = random.normal(0, scale, shape) if dtype.kind == "f" else random.integers(8, size=shape)
        feeds[value.name] = np.asarray(drawn, dtype)
    return feeds


def assert_same_results(model, result, plugins, tolerance=1e-5, **options):
    """At sizes that the substitution has not seen."""
    feeds = random_inputs(model, **options)
    expected = session(model, optimize=False).run(None, feeds)
    for got, wanted in zip(session(result, plugins=plugins).run(None, feeds), expected, strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())
