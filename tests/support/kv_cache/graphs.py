"""Graphs written or edited directly, for what no exporter here produces."""

import copy

import numpy as np
import onnx
from kv_cache.oracle import all_nodes
from onnx import helper, numpy_helper

_INTEGER_ATTENTION = """
<ir_version: 10, opset_import: ["": 18]>
decoder (int64[batch, sequence] input_ids) => (float[batch, sequence, 97] logits)
<int64[4] split = {0, 0, 4, 8}, int64[3] merge = {0, 0, 32}, int64[1] one = {1}, float masked = {-1e9},
 float scale = {0.03}, float weight_scale = {0.004}, float squared = {0.0003}, float projected = {0.00006},
 float both = {0.00012}, uint8 middle = {128}, uint8 zero = {0}>
{
    x = Gather(embedding, input_ids)
    x8 = QuantizeLinear(x, scale, middle)
    PROJECTIONS
    qt = Transpose<perm = [0, 2, 1, 3]>(q8)
    kt = Transpose<perm = [0, 2, 3, 1]>(k8)
    vt = Transpose<perm = [0, 2, 1, 3]>(v8)
    integer_scores = MatMulInteger(qt, kt, middle, middle)
    float_scores = Cast<to = 1>(integer_scores)
    scores = Mul(float_scores, squared)
    square = Shape<start = 2>(scores)
    full = Expand(masked, square)
    diagonal = Squeeze(one)
    mask = Trilu(full, diagonal)
    masked_scores = Add(scores, mask)
    weights = Softmax(masked_scores)
    w8 = QuantizeLinear(weights, weight_scale, zero)
    integer_context = MatMulInteger(w8, vt, zero, middle)
    float_context = Cast<to = 1>(integer_context)
    context = Mul(float_context, both)
    by_token = Transpose<perm = [0, 2, 1, 3]>(context)
    merged = Reshape(by_token, merge)
    logits = MatMul(merged, head)
}
"""
_PROJECTION = """
    @_product = MatMulInteger(x8, @_weight, middle, middle)
    @_sum = BIAS
    @_float = Cast<to = 1>(@_sum)
    @_scaled = Mul(@_float, projected)
    @_heads = Reshape(@_scaled, split)
    @8 = QuantizeLinear(@_heads, scale, middle)
"""


def integer_attention(bias):
    """Attention as QuantizeLinear, Transpose and MatMulInteger, with fixed scales."""
    projection = _PROJECTION.replace("BIAS", "Add(@_product, @_bias)" if bias else "Identity(@_product)")
    text = _INTEGER_ATTENTION.replace("PROJECTIONS", "".join(projection.replace("@", name) for name in "qkv"))
    model, random = onnx.parser.parse_model(text), np.random.default_rng(0)
    weights = {
        "embedding": random.standard_normal((97, 32), "f"),
        "head": random.standard_normal((32, 97), "f"),
    }
    for name in "qkv":
        weights[f"{name}_weight"] = random.integers(256, size=(32, 32), dtype=np.uint8)
        if bias:
            weights[f"{name}_bias"] = random.integers(-9000, 9000, 32, np.int32)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def with_plugin_ops(model, suffixes, declare=False):
    """Moves the nodes whose names end so to a domain that neither onnx nor ONNX Runtime knows."""
    model = onnx.shape_inference.infer_shapes(model) if declare else copy.deepcopy(model)
    for node in model.graph.node:
        if any(node.name.endswith(suffix) for suffix in suffixes):
            node.domain, node.op_type = "my_ops", f"my_{node.op_type}"
    model.opset_import.append(helper.make_opsetid("my_ops", 1))
    return model


def with_example_ops(model):
    """A handwritten decoder that computes the same with gemm_relu's op and the `add` of basics."""
    model = copy.deepcopy(model)
    makers = {node.output[0]: node for node in model.graph.node}
    for node in model.graph.node:
        if node.op_type == "Relu":
            add = makers[node.input[0]]
            bias, product = add.input
            node.input[:] = [*makers[product].input, bias]
            node.domain = node.op_type = "gemm_relu"
        elif node.name.endswith("mlp.2/Add"):
            node.domain, node.op_type = "basics", "add"
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in ("basics", "gemm_relu"))
    return model


def without_plugin_ops(model):
    model = copy.deepcopy(model)
    for node in all_nodes(model.graph):
        if node.domain == "my_ops":
            node.domain, node.op_type = "", node.op_type.removeprefix("my_")
    return model


def renamed_input(model, old, new):
    model = copy.deepcopy(model)
    next(each for each in model.graph.input if each.name == old).name = new
    for node in model.graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
    return model
