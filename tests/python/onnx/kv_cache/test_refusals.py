import copy

import onnx
import pytest
import torch
from kv_cache import handwritten as styles
from kv_cache.exports import exported
from kv_cache.graphs import renamed_input
from kv_cache.handwritten import handwritten
from kv_cache.oracle import inject
from kv_cache.translators import exported_decoder
from onnx import helper

import dlop
from dlop.onnx import KeyValueCacheInjector, UnsupportedModelError


def refusal_of(model):
    before = model.SerializeToString()
    with pytest.raises(UnsupportedModelError) as caught:
        KeyValueCacheInjector().apply(model)
    assert isinstance(caught.value, dlop.Error)
    assert model.SerializeToString() == before
    return str(caught.value).removeprefix("cannot inject a KV cache: ")


def test_an_encoder():
    assert refusal_of(exported("bert")) == (
        "the model is not causal, like an encoder: "
        "node '/model/bert/encoder/layer.0/attention/self/Softmax' (Softmax) lets tokens see later ones"
    )


@pytest.mark.parametrize(
    ("attend", "exporter", "opset", "op_type"),
    [
        (styles.unmasked, "tracer", 18, "Softmax"),
        (styles.one_token_ahead, "tracer", 18, "Softmax"),
        (styles.one_token_ahead, "dynamo", 23, "Attention"),
    ],
)
def test_a_mask_that_is_not_causal(attend, exporter, opset, op_type):
    assert refusal_of(handwritten(attend, exporter, opset)).endswith(
        f"({op_type}) lets tokens see later ones"
    )


@pytest.mark.parametrize("name", ["past_key_values.0.key", "memory"])
def test_a_model_that_has_a_cache(name):
    message = refusal_of(renamed_input(inject(handwritten()), "past_key_values.0.key", name))
    assert message == (
        f"the model already has a cache: input '{name}', read by node 'kv_cache/present.0.key' (Concat), "
        "holds past keys or values"
    )


@pytest.mark.parametrize("is_declared_dynamic", [False, True])
def test_a_length_baked_in_by_tracing(is_declared_dynamic):
    model = copy.deepcopy(handwritten(dynamic=False))
    if is_declared_dynamic:
        model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "sequence"
    assert "was baked in by tracing: node '/Add' (Add) fails on 2 x 7 tokens" in refusal_of(model)


def test_a_length_fixed_in_the_input():
    model = copy.deepcopy(handwritten())
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 6
    assert (
        "baked in: input 'input_ids', read by node '/tokens/Gather' (Gather), takes exactly 6"
        in refusal_of(model)
    )


@pytest.mark.parametrize(
    ("mix", "op_type"),
    [
        (lambda x: x.cumsum(1), "CumSum"),
        (lambda x: x - x.mean(1, keepdim=True), "ReduceMean"),
        (lambda x: x / x.max(), "ReduceMax"),
        (lambda x: x.flip(1), "Slice"),
        (lambda x: x.roll(1, 1), "Slice"),
        (lambda x: x + x[:, :1], "Slice"),
        (lambda x: x + x[:, -1:], "Add"),
        (lambda x: torch.nn.functional.pad(x, (0, 0, 1, -1)), "Pad"),
        (lambda x: x.softmax(1), "Softmax"),
        (lambda x: x.reshape(x.shape[0], 32, -1).transpose(1, 2), "Reshape"),
        (lambda x: torch.ones(x.shape[1], x.shape[1]).tril() @ x, "MatMul"),
        (lambda x: x[:, torch.arange(x.shape[1]) // 2], "Gather"),
        (lambda x: (x[:, :, None] * x[:, None]).sum(2), "Mul"),
        (lambda x: torch.nn.functional.max_pool1d(x.transpose(1, 2), 3, 1, 1).transpose(1, 2), "MaxPool"),
    ],
)
def test_mixing_outside_attention(mix, op_type):
    message = refusal_of(handwritten(mix=mix))
    assert message.startswith("the model mixes tokens outside attention: node '/layers/layers.0/")
    assert f"({op_type})" in message


def test_positions_that_are_counted_from_the_tokens():
    assert refusal_of(exported_decoder("m2m_100")).startswith(
        "node '/decoder/embed_positions/CumSum' (CumSum) counts along the tokens' values, as M2M100"
    )


def test_a_convolution_over_tokens():
    assert refusal_of(exported("lfm2")) == (
        "the model mixes tokens outside attention: "
        "node '/model/model/layers.0/conv/Conv' (Conv) works along the sequence axis"
    )


def test_attention_without_a_softmax():
    assert "(MatMul) sums over tokens with weights that come from no Softmax" in refusal_of(
        handwritten(styles.linear_attention)
    )


def test_no_attention():
    assert refusal_of(handwritten(lambda q, k, v, layer: q * k + v)).startswith("found no attention")


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ([["batch", "n", "m"]], "may have a dynamic batch and one dynamic length"),
        ([["batch", "n", 32], ["batch", "m", 32]], "must have the encoder's length, as in 'extra0'"),
        ([["batch", "sequence", 32]], "if it is an encoder's output, call it 'encoder_hidden_states'"),
    ],
)
def test_other_inputs_whose_sizes_cannot_be_followed(shapes, cause):
    model = copy.deepcopy(handwritten())
    for number, shape in enumerate(shapes):
        model.graph.input.append(
            helper.make_tensor_value_info(f"extra{number}", onnx.TensorProto.FLOAT, shape)
        )
    assert cause in refusal_of(model)


def test_an_input_for_each_token_whose_length_has_another_name():
    model = copy.deepcopy(handwritten())
    model.graph.input.append(
        helper.make_tensor_value_info("extra", onnx.TensorProto.FLOAT, ["batch", "n", 32])
    )
    next(node for node in model.graph.node if node.name == "/Add").input[1] = "extra"
    assert refusal_of(model).endswith(
        "'extra' was taken for an encoder's input, since its length is n and that of the tokens is sequence"
    )


def test_a_square_mask_input():
    model = copy.deepcopy(exported("gpt2", "tracer", "eager", "f32", "mask"))
    model.graph.input[1].type.tensor_type.shape.dim.add(dim_param="sequence")
    assert "must have the shape [batch, sequence]; got [batch,sequence,sequence]" in refusal_of(model)


def test_models_that_are_empty_old_or_broken():
    assert refusal_of(onnx.ModelProto()) == "the model is empty: its graph has no outputs"
    old, broken = copy.deepcopy(handwritten()), copy.deepcopy(handwritten())
    old.opset_import[0].version = 10
    assert refusal_of(old) == "the model's opset must be 11 or later; got 10"
    del broken.graph.initializer[0]
    assert refusal_of(broken).startswith("the model is not valid ONNX: ")


@pytest.mark.parametrize("text", [b"/tokens/Gather", b"/Constant", b"Softmax", b"pytorch"])
def test_text_damaged_in_the_file(text):
    damaged = handwritten().SerializeToString().replace(text, b"\xff" + text[1:], 1)
    assert refusal_of(onnx.load_from_string(damaged)).startswith("the model is not valid ONNX: ")


def test_damaged_constants_and_a_cycle():
    short, bare, cyclic = (copy.deepcopy(handwritten()) for _ in range(3))
    for node in short.graph.node:
        if node.op_type == "Constant":
            node.attribute[0].t.raw_data = node.attribute[0].t.raw_data[:-1]
    next(node for node in bare.graph.node if node.op_type == "Constant").ClearField("attribute")
    next(node for node in cyclic.graph.node if node.op_type == "Softmax").input[0] = "logits"
    for model in (short, bare, cyclic):
        assert " is not valid ONNX: " in refusal_of(model)


def test_a_path_in_place_of_a_model():
    with pytest.raises(
        dlop.ArgumentError, match=r"'model' must be an onnx\.ModelProto, as onnx\.load returns; got str"
    ):
        KeyValueCacheInjector().apply("model.onnx")
