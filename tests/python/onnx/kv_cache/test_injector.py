import copy
import logging
import subprocess
import sys

import numpy as np
import onnx
import pytest
from kv_cache import handwritten as styles
from kv_cache.exports import exported
from kv_cache.graphs import renamed_input, with_plugin_ops, without_plugin_ops
from kv_cache.handwritten import handwritten
from kv_cache.oracle import assert_cached_well, empty_cache, feed, inject, largest_error, session, step
from onnx import helper

from dlop.onnx import KeyValueCacheInjector

LLAMA = ("llama", "tracer", "sdpa", "f32", "mask+positions")
GPT2 = ("gpt2", "tracer", "eager", "f32", "mask")


def signature(values):
    return [(v.name, [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim]) for v in values]


def test_the_interface():
    graph = inject(exported(*LLAMA)).graph
    parts = ["0.key", "0.value", "1.key", "1.value"]
    assert signature(graph.input) == [
        ("input_ids", ["batch", "sequence"]),
        ("attention_mask", ["batch", "total_sequence_length"]),
        ("position_ids", ["batch", "sequence"]),
        *((f"past_key_values.{part}", ["batch", 2, "past_sequence_length", 8]) for part in parts),
    ]
    assert signature(graph.output) == [
        ("logits", ["batch", "sequence", 97]),
        *((f"present.{part}", ["batch", 2, "total_sequence_length", 8]) for part in parts),
    ]


def test_model_type_is_any_name_and_changes_nothing(caplog):
    with caplog.at_level(logging.INFO, "dlop.onnx"):
        results = [KeyValueCacheInjector(name).apply(exported(*LLAMA)) for name in (None, "opt", "100%s né")]
    assert results[0] == results[1] == results[2]
    assert caplog.messages[0] == "Found 4 matches: the keys and values of 2 layers"
    assert caplog.messages[2].startswith("Found 4 matches in the 100%s né model")


def test_importing_dlop_does_not_import_onnx():
    subprocess.run([sys.executable, "-c", "import sys, dlop; assert 'onnx' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("case", "suffixes"),
    [
        (LLAMA, ["act_fn/Sigmoid"]),
        (LLAMA, ["_proj/MatMul", "lm_head/MatMul", "embed_tokens/Gather"]),
        (LLAMA, ["rotary_emb/Cos", "self_attn/Mul_1"]),
        (GPT2, ["/Gemm", "/LayerNormalization", "/Tanh"]),
    ],
)
@pytest.mark.parametrize("declare", [False, True])
def test_plugin_ops_survive(case, suffixes, declare):
    model = with_plugin_ops(exported(*case), suffixes, declare)
    with pytest.warns(
        UserWarning, match="assuming that these plugin ops treat each token apart.*my_ops::my_"
    ):
        cached = inject(model)
    onnx.checker.check_model(cached)
    before, after = (
        [(n.name, n.op_type) for n in m.graph.node if n.domain == "my_ops"] for m in (model, cached)
    )
    assert sorted(before) == sorted(after) != []
    assert helper.make_opsetid("my_ops", 1) in cached.opset_import
    assert largest_error(exported(*case), without_plugin_ops(cached)) < 1e-5


def test_a_plugin_op_whose_width_cannot_be_guessed():
    model = with_plugin_ops(handwritten(), ["mlp.0/MatMul"])
    plugins = [node for node in model.graph.node if node.domain]
    weights = {node.name: node.input.pop() for node in plugins}
    with pytest.warns(UserWarning, match="plugin ops"):
        cached = inject(model)
    cached.graph.initializer.extend(each for each in model.graph.initializer if each.name in weights.values())
    for node in cached.graph.node:
        node.input.extend([weights[node.name]] if node.domain else [])
    assert largest_error(handwritten(), without_plugin_ops(cached)) < 1e-5


def test_local_functions_are_seen_into():
    inner = handwritten()
    names = [each.name for each in inner.graph.initializer]
    body = helper.make_function(
        "local", "All", ["input_ids", *names], ["logits"], inner.graph.node, inner.opset_import
    )
    model = copy.deepcopy(inner)
    del model.graph.node[:]
    model.graph.node.append(helper.make_node("All", ["input_ids", *names], ["logits"], domain="local"))
    model.functions.append(body)
    model.opset_import.append(helper.make_opsetid("local", 1))
    assert_cached_well(model)


def test_a_split_into_a_sequence():
    model = copy.deepcopy(handwritten())
    nodes = []
    for node in model.graph.node:
        if node.op_type != "Split":
            nodes.append(node)
            continue
        nodes.append(helper.make_node("SplitToSequence", node.input, [node.name], axis=2))
        for index, name in enumerate(node.output):
            nodes.append(helper.make_node("Constant", [], [f"{name}@"], value_int=index))
            nodes.append(helper.make_node("SequenceAt", [node.name, f"{name}@"], [name]))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    assert_cached_well(model)


def test_a_fixed_batch_stays_fixed():
    model = copy.deepcopy(exported(*GPT2))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    assert largest_error(model, inject(model), batch=1) < 1e-5


def test_the_tokens_may_have_another_name():
    cached = assert_cached_well(renamed_input(handwritten(styles.einsum, "tracer"), "input_ids", "idx"))
    assert cached.graph.input[0].name == "idx"


def test_present_outputs_without_a_past_are_replaced():
    model = copy.deepcopy(handwritten())
    split = next(node for node in model.graph.node if node.op_type == "Split")
    model.graph.node.append(helper.make_node("Identity", [split.output[1]], ["present.0.key"]))
    model.graph.output.append(
        helper.make_tensor_value_info("present.0.key", onnx.TensorProto.FLOAT, ["b", "s", 32])
    )
    assert len(assert_cached_well(model).graph.output) == 5


@pytest.mark.parametrize("name", ["present.0.key", "past_key_values.1.value"])
def test_an_inner_tensor_may_have_a_name_of_the_cache(name):
    model = copy.deepcopy(handwritten())
    old = next(node for node in model.graph.node if node.op_type == "Split").output[1]
    for names in (names for node in model.graph.node for names in (node.input, node.output)):
        names[:] = [name if each == old else each for each in names]
    assert_cached_well(model)


def test_nodes_in_any_order_and_the_default_domain_by_its_long_name():
    model = copy.deepcopy(handwritten())
    model.graph.node.reverse()
    model.opset_import[0].domain = "ai.onnx"
    cached = inject(model)
    onnx.checker.check_model(cached)
    assert largest_error(handwritten(), cached) < 1e-5


def test_weights_listed_as_inputs():
    model = copy.deepcopy(handwritten())
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    assert_cached_well(model)


def test_position_ids_are_used_as_given():
    model = exported(*LLAMA)
    ids = np.array([[5, 6, 7, 8, 9]])
    mask, positions = np.ones_like(ids), np.array([[3, 40, 41, 7, 90]])
    runner = session(inject(model))
    _, cache = step(
        runner,
        feed(runner, ids[:, :3], mask[:, :3]) | {"position_ids": positions[:, :3]},
        empty_cache(runner, 1),
    )
    logits, _ = step(runner, feed(runner, ids, mask, 3) | {"position_ids": positions[:, 3:]}, cache)
    expected = session(model).run(
        None, {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    )[0]
    np.testing.assert_allclose(logits, expected[:, 3:], atol=1e-4)


@pytest.mark.parametrize("is_three_dimensional", [False, True])
def test_the_attention_operator_with_a_window_and_a_padding_bias(is_three_dimensional):
    heads = "q_num_heads = 4, kv_num_heads = 4," if is_three_dimensional else ""
    split = "Identity(x)" if is_three_dimensional else "Transpose<perm = [0, 2, 1, 3]>(by_head)"
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 25]>
        decoder (int64[b, s] input_ids, int64[b, s] attention_mask) => (float[b, s, 32] logits)
        <int64[4] shape = {{0, 0, 4, 8}}, int64[3] flat = {{0, 0, 32}}, int64[2] axes = {{1, 2}},
         float far = {{50}}>
        {{
            x = Gather(embedding, input_ids)
            by_head = Reshape(x, shape)
            q = {split}
            real = Cast<to = 1>(attention_mask)
            bias = Mul(real, far)
            row = Unsqueeze(bias, axes)
            length = Shape<start = 1>(input_ids)
            square = Concat<axis = 0>(length, length)
            mask = Expand(row, square)
            y = Attention<{heads} is_causal = 1, left_window_size = 3>(q, q, q, mask)
            z = {"Identity(y)" if is_three_dimensional else "Transpose<perm = [0, 2, 1, 3]>(y)"}
            logits = Reshape(z, flat)
        }}""")
    table = np.random.default_rng(0).standard_normal((97, 32), "f") / 2
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "embedding"))
    assert_cached_well(model)
