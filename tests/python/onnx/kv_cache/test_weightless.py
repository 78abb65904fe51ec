"""Models loaded with `load_external_data=False`, whose data is out of reach during injection."""

import copy

import onnx
import pytest
import torch
from kv_cache.exports import SWITCH, exported
from kv_cache.handwritten import handwritten, heads, later, merged
from kv_cache.oracle import assert_well_formed, bytes_written, inject, largest_error
from kv_cache.translators import exported_decoder
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from dlop.onnx import UnsupportedModelError

GPT2 = ("gpt2", "tracer", "eager", "f32", "mask")
OPT = ("opt", "dynamo", "sdpa", "f32", "ids")


def inject_weightless(model, folder, **options):
    """Returns the result, saved beside the data and loaded with it."""
    onnx.save(copy.deepcopy(model), folder / "m.onnx", save_as_external_data=True, location="w", **options)
    (folder / "w").rename(folder / "hidden")
    weightless = onnx.load(folder / "m.onnx", load_external_data=False)
    with pytest.warns(UserWarning, match="could not be validated"):
        onnx.save(inject(weightless), folder / "cached.onnx")
    (folder / "hidden").rename(folder / "w")
    onnx.checker.check_model(folder / "cached.onnx")
    return onnx.load(folder / "cached.onnx")


def refusal_of(model, folder, **options):
    onnx.save(copy.deepcopy(model), folder / "m.onnx", save_as_external_data=True, **options)
    with pytest.raises(UnsupportedModelError) as caught:
        inject(onnx.load(folder / "m.onnx", load_external_data=False))
    return str(caught.value)


@pytest.mark.parametrize(
    "case", [GPT2, *((name, *GPT2[1:]) for name in ("gpt_neo", "mpt")), OPT], ids="-".join
)
def test_external_weights(case, tmp_path):
    cached = inject_weightless(exported(*case), tmp_path, convert_attribute=True)
    assert largest_error(exported(*case), cached) < 1e-5


@pytest.mark.parametrize(
    "case",
    [
        GPT2,
        OPT,
        ("llama", "dynamo", "eager", "f16", "positions"),
        ("mistral", "dynamo", "operator", "f32", "mask"),
        *(
            pytest.param((name, "dynamo", "eager", "f32", "mask"), marks=pytest.mark.full)
            for name in ("bloom", "codegen", "gpt2", "gpt_neox")
        ),
    ],
    ids="-".join,
)
def test_every_initializer_external(case, tmp_path):
    cached = inject_weightless(exported(*case), tmp_path, size_threshold=0)
    assert_well_formed(onnx.ModelProto(), cached)
    assert largest_error(exported(*case), cached) < (1e-2 if "f16" in case else 1e-5)
    short, middle, long = (bytes_written(cached, context, tmp_path) for context in (20, 60, 100))
    assert long - middle == middle - short > 0


def test_cross_attention(tmp_path):
    model = exported_decoder("t5", "tracer", "eager", True)
    assert largest_error(model, inject_weightless(model, tmp_path)) < 1e-5


def weighing(change):
    def attend(q, k, v, layer):
        return merged(change(heads(q) @ heads(k).transpose(2, 3), q).softmax(-1) @ heads(v))

    return handwritten(attend, context=64)


@pytest.mark.parametrize("is_bias", [False, True])
def test_an_unloaded_table_that_lets_a_token_see_ahead(is_bias, tmp_path):
    table = torch.zeros(64, 64) if is_bias else torch.ones(64, 64).triu(1)
    table[5, SWITCH] = 2e9 * is_bias

    def change(scores, q):
        part = table[: q.shape[1], : q.shape[1]]
        return scores.masked_fill(later(q), -1e9) + part if is_bias else scores.masked_fill(part > 0, -1e9)

    model = weighing(change)
    cached = inject_weightless(model, tmp_path, convert_attribute=True)
    assert largest_error(model, cached, steps=(3, SWITCH - 4, 1)) < 1e-4
    with pytest.raises(Fail, match="lets tokens see later ones"):
        largest_error(model, cached, steps=(SWITCH, 1))


def test_an_unloaded_table_of_biases_that_rises_unevenly(tmp_path):
    table = torch.linspace(0, 30, 512).sin()[None]
    model = weighing(lambda scores, q: (scores + table[:, -q.shape[1] :]).masked_fill(later(q), -1e9))
    with pytest.raises(Fail, match=r"needs the table that node .* reads to rise evenly"):
        largest_error(model, inject_weightless(model, tmp_path, convert_attribute=True))


def test_an_external_weight_in_a_branch(tmp_path):
    model = copy.deepcopy(handwritten())
    table = next(each for each in model.graph.initializer if each.name == "tokens.weight")
    inner = onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(table), "inner")
    result = helper.make_tensor_value_info("table", table.data_type, table.dims)
    branch = helper.make_graph(
        [helper.make_node("Identity", ["inner"], ["table"])], "b", [], [result], [inner]
    )
    model.graph.node.insert(
        0, helper.make_node("If", ["yes"], [table.name], then_branch=branch, else_branch=branch)
    )
    model.graph.initializer.remove(table)
    model.graph.initializer.append(helper.make_tensor("yes", onnx.TensorProto.BOOL, [], [True]))
    assert largest_error(handwritten(), inject_weightless(model, tmp_path)) < 1e-5


def test_sizes_that_are_neither_loaded_nor_declared(tmp_path):
    message = refusal_of(exported(*GPT2), tmp_path, size_threshold=0, convert_attribute=True)
    assert "the shape of the output of node '/model/" in message
    assert message.endswith("load the model with its data, or use `dlop kv-cache`")


@pytest.mark.parametrize("exporter", ["tracer", pytest.param("dynamo", marks=pytest.mark.full)])
def test_an_encoder(exporter, tmp_path):
    model = exported("bert") if exporter == "tracer" else exported("bert", exporter)
    assert "like an encoder" in refusal_of(model, tmp_path, size_threshold=0)


@pytest.mark.parametrize("case", [OPT, ("mistral", "dynamo", "operator", "f32", "mask")], ids="-".join)
def test_an_unloaded_mask_that_cannot_order_the_tokens(case, tmp_path):
    model = copy.deepcopy(exported(*case))
    for index, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type in ("Equal", "Greater", "LessOrEqual"):
            flags = [f"{node.name}/{side}" for side in range(2)]
            casts = [helper.make_node("Cast", [a], [b], to=9) for a, b in zip(node.input, flags, strict=True)]
            node.op_type, node.input[:] = "And", flags
            for cast in casts:
                model.graph.node.insert(index, cast)
    assert "like an encoder" in refusal_of(model, tmp_path, size_threshold=0)
