"""Models of transformers, as both exporters write them, against PyTorch and beside the KV cache."""

import functools
import io
import warnings

import numpy as np
import onnx
import pytest
import torch
import transformers
from kv_cache.exports import VOCABULARY, Logits, export, pretend_trained
from kv_cache.oracle import largest_error, session
from onnx_substitution import operators, plugin_nodes, substituted

from dlop.onnx import KeyValueCacheInjector

NAMES = ["input_ids", "attention_mask"]
LLAMA = {"rms_norm": 5, "rope": 4, "softmax": 2, "swiglu": 2}
SITES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"rms_norm": 9},
    "olmo2": LLAMA | {"rms_norm": 9},
    "phi3": LLAMA,
    "granite": LLAMA,
    "gemma": {"rms_norm": 5, "rope": 4, "softmax": 2},
    "gemma3_text": {"rms_norm": 13, "rope": 4, "softmax": 2},
    "gpt2": {"layer_norm": 5, "softmax": 2},
    "opt": {"layer_norm": 5, "softmax": 2},
    "gpt_neox": {"layer_norm": 5, "rope": 4, "softmax": 2},
    "stablelm": {"layer_norm": 5, "rope": 4, "softmax": 2, "swiglu": 2},
    "bert": {"layer_norm": 6, "softmax": 2},
}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def sites_of(architecture, model):
    """From opset 23 on, the exporter may fuse a softmax into an Attention node."""
    is_fused = "Attention" in operators(model)
    return {op: count for op, count in SITES[architecture].items() if op != "softmax" or not is_fused}


def with_distinct_norms(model):
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    return model


@functools.cache
def both(architecture, exporter="tracer", opset=18, dtype=torch.float32):
    module = Logits(with_distinct_norms(pretend_trained(architecture)).to(dtype), NAMES)
    return module, export(module, NAMES, exporter, opset)


def assert_as_in_pytorch(module, result, plugins, tolerance=1e-4):
    ids, mask = torch.randint(3, VOCABULARY, (4, 19)), torch.ones(4, 19, dtype=torch.int64)
    mask[1, 15:] = 0
    expected = module([ids, mask]).detach().float().numpy()
    (got,) = session(result, plugins=plugins).run(
        None, {"input_ids": ids.numpy(), "attention_mask": mask.numpy()}
    )
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("architecture", [name if name == "gpt2" else full(name) for name in SITES])
def test_the_tracer(llm, architecture):
    module, model = both(architecture)
    result, report = substituted(model, llm)
    assert report.counts == sites_of(architecture, model), report
    assert_as_in_pytorch(module, result, [llm])


@pytest.mark.parametrize(
    ("architecture", "opset"),
    [
        full("llama", 18),
        ("llama", 23),
        full("qwen3", 20),
        full("gemma", 23),
        full("gpt2", 20),
        full("bert", 20),
    ],
)
def test_dynamo(llm, architecture, opset):
    module, model = both(architecture, "dynamo", opset)
    result, report = substituted(model, llm)
    assert report.counts == sites_of(architecture, model), report
    assert not {"Sigmoid", "Sqrt", "RMSNormalization", "RotaryEmbedding"} & set(operators(result))
    assert_as_in_pytorch(module, result, [llm])


@pytest.mark.parametrize(
    ("architecture", "exporter"), [full("llama", "tracer"), full("gemma", "tracer"), full("llama", "dynamo")]
)
def test_f16(llm, architecture, exporter):
    module, model = both(architecture, exporter, dtype=torch.float16)
    result, report = substituted(model, llm)
    assert report.counts == sites_of(architecture, model), report
    assert_as_in_pytorch(module, result, [llm], 2e-2)


@pytest.mark.full
def test_layer_norms_that_an_old_opset_spells_out(llm):
    module, model = both("gpt2", opset=14)
    result, report = substituted(model, llm)
    assert "LayerNormalization" not in operators(model)
    assert report.counts == SITES["gpt2"], report
    assert_as_in_pytorch(module, result, [llm])


def test_images_of_a_size_that_the_file_does_not_tell(llm):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    config = transformers.ViTConfig(image_size=24, patch_size=8, attn_implementation="eager", **sizes)
    vit, file = with_distinct_norms(transformers.ViTForImageClassification(config).eval()), io.BytesIO()
    images, axes = torch.randn(5, 3, 24, 24), {"pixels": {0: "batch", 2: "height", 3: "width"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(vit, (images[:2],), file, input_names=["pixels"], dynamic_axes=axes, dynamo=False)
    result, report = substituted(
        onnx.load_from_string(file.getvalue()), llm, sizes={"height": 24, "width": 24}
    )
    assert report.counts == {"layer_norm": 5, "softmax": 2}, report
    (got,) = session(result, plugins=[llm]).run(None, {"pixels": images.numpy()})
    np.testing.assert_allclose(got, vit(images).logits.detach(), atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", ["substitute", "cache"])
@pytest.mark.parametrize(
    ("architecture", "exporter", "opset"),
    [
        ("llama", "tracer", 18),
        full("llama", "dynamo", 18),
        full("llama", "dynamo", 23),
        full("gpt2", "tracer", 18),
    ],
)
def test_with_a_kv_cache(llm, architecture, exporter, opset, first):
    _, model = both(architecture, exporter, opset)
    inject = KeyValueCacheInjector().apply
    result = (
        inject(substituted(model, llm)[0]) if first == "substitute" else substituted(inject(model), llm)[0]
    )
    assert plugin_nodes(result) == sites_of(architecture, model)
    assert not {"Softmax", "Sigmoid", "Sqrt"} & set(operators(result))
    assert largest_error(model, result, batch=3 if opset < 23 else 1, plugins=[llm]) < 1e-4


def test_an_op_that_the_cache_must_change_becomes_standard_nodes_again(plugin):
    attention = plugin("attention_scores")
    _, model = both("gpt2")
    result, report = substituted(model, attention)
    assert report.counts == {"scores": 2}, report
    with pytest.warns(
        UserWarning, match="standard ones again: 2 of attention_scores::scores; run dlop substitute"
    ):
        cached = KeyValueCacheInjector().apply(result)
    assert not plugin_nodes(cached) and not cached.functions
    assert largest_error(model, cached) < 1e-4
