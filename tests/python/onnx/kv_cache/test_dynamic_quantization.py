"""Such a model's scales cover all the tokens of a call, so it is judged by its dequantised form."""

import copy
import re

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from kv_cache.exports import exported
from kv_cache.oracle import (
    assert_well_formed,
    cache_types,
    inject,
    largest_error,
    session,
    uncached_logits,
)
from kv_cache.quantizers import quantized
from kv_cache.translators import exported_decoder
from onnx import numpy_helper

from dlop._cli import main
from dlop.onnx._kv_cache.rewriting.rewrite import Rewrite
from dlop.onnx._kv_cache.rewriting.rows import Rows
from dlop.onnx._kv_cache.verification.dequantize import dequantized

GPT2 = ("gpt2", "tracer", "eager", "f32", "mask")
LLAMA = ("llama", "tracer", "sdpa", "f32", "mask+positions")
T5 = ("t5", "tracer", "eager", True)
NOISE = r"(\S+) with the cache, and (\S+) without"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dynamic(model, attention_too=False, **options):
    return quantized(model, "dynamic", extra_options={"MatMulConstBOnly": not attention_too}, **options)


def fused(model):
    """With ONNX Runtime's own operators for the quantised products."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "fused.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    others = ["LayerNormFusion", "SimplifiedLayerNormFusion", "SkipLayerNormFusion", "MatMulScaleFusion"]
    others += ["MatmulTransposeFusion"]
    onnxruntime.InferenceSession(model.SerializeToString(), options, disabled_optimizers=others)
    result = onnx.load("fused.onnx")
    assert {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"} <= {node.op_type for node in result.graph.node}
    return result


def unsorted(model):
    model.graph.node.reverse()
    return model


def command(model, capsys, status=0, **options):
    onnx.save(copy.deepcopy(model), "model.onnx", **options)
    assert main(["kv-cache", "model.onnx", "cached.onnx"]) == status
    return capsys.readouterr()


@pytest.mark.parametrize("case", [GPT2, LLAMA])
@pytest.mark.parametrize("attention_too", [False, True])
def test_it_warns_and_is_as_near_as_its_own_noise(case, attention_too):
    original = exported(*case)
    model = dynamic(original, attention_too)
    with pytest.warns(UserWarning, match="quantises dynamically, .* the cached model rounds differently"):
        cached = inject(model)
    assert_well_formed(model, cached)
    assert {element for element, _, _ in cache_types(cached)} == {onnx.TensorProto.FLOAT}
    assert largest_error(model, cached, batch=1, steps=(9,), optimize=False) < 1e-5
    assert largest_error(model, cached) < 2 * largest_error(model, inject(original))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("change", [lambda model: model, fused], ids=["plain", "fused"])
def test_the_dequantised_form_is_the_float_model_with_rounded_weights(per_channel, change, tmp_path):
    model = dynamic(exported(*LLAMA), per_channel=per_channel)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    reference = copy.deepcopy(exported(*LLAMA))
    weights = [tensor for tensor in reference.graph.initializer if f"{tensor.name}_quantized" in stored]
    assert len(weights) == 15
    for tensor in weights:
        values, zero, scale = (
            stored[f"{tensor.name}_{part}"] for part in ("quantized", "zero_point", "scale")
        )
        tensor.raw_data = ((values.astype("f") - zero) * scale).tobytes()

    onnx.save(change(model), "model.onnx")
    ids = np.random.default_rng(0).integers(3, 90, (2, 9))
    got, expected = (
        uncached_logits(session(each), ids, np.ones_like(ids))
        for each in (dequantized(tmp_path / "model.onnx"), reference)
    )
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: unsorted(dynamic(exported(*GPT2), operators=None)),
        lambda: dynamic(exported(*LLAMA), attention_too=True),
        lambda: fused(dynamic(exported(*LLAMA))),
        lambda: dynamic(exported_decoder(*T5)),
        lambda: dynamic(exported_decoder(*T5), attention_too=True),
    ],
    ids=["everything", "attention too", "fused", "cross-attention", "cross-attention too"],
)
def test_the_command_verifies_the_rewrite_exactly_and_compares_the_noise(make, capsys):
    out = command(make(), capsys, save_as_external_data=True).out
    assert float(re.search(r"Largest error: (\S+), .* with both dequantised", out)[1]) < 1e-3
    cached, original = map(float, re.search(NOISE, out).groups())
    assert 0 < cached < 1.05 * original


def test_a_wrong_rewrite_fails(capsys, monkeypatch, tmp_path):
    def first_rows(self, value, span, depth=0):
        return self._build.slice(value, span.axis, self._build.constant([0]), self._build.new)

    monkeypatch.setattr(Rows, "of", first_rows)
    message = command(dynamic(exported(*GPT2)), capsys, status=1).err
    assert re.search("differs from the original by .* with both dequantised; nothing was written", message)
    assert not (tmp_path / "cached.onnx").exists()


def test_a_cache_that_only_rounds_worse_fails(capsys, monkeypatch, tmp_path):
    """Each scale is made to cover twice the range, by more rows that are cut off after quantising."""
    apply = Rewrite.apply

    def with_coarser_scales(self, conditions):
        apply(self, conditions)
        build = self._build
        for node in [node for node in self._graph if node.op_type == "DynamicQuantizeLinear"]:
            (value,), uses = node.inputs, node.outputs[0].uses()
            doubled = build.op("Mul", value, build.constant(2, ir.DataType.FLOAT))
            node.replace_input_with(0, build.op("Concat", value, doubled, axis=0))
            for use in uses:
                use.node.replace_input_with(
                    use.idx, build.slice(node.outputs[0], 0, build.constant([0]), build.batch)
                )

    monkeypatch.setattr(Rewrite, "apply", with_coarser_scales)
    message = command(dynamic(exported(*LLAMA)), capsys, status=1).err
    assert "the cache takes the model further from its dequantised form" in message
    cached, original = map(float, re.search(NOISE, message).groups())
    assert cached > original
    assert not (tmp_path / "cached.onnx").exists()
