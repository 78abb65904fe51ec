import itertools

import numpy as np
import onnx
import pytest
import torch
from kv_cache import handwritten as styles
from kv_cache.exports import ARCHITECTURES, LAYERS, RESCALING, exported, pretend_trained
from kv_cache.handwritten import handwritten
from kv_cache.oracle import (
    assert_cached_well,
    bytes_written,
    cache_types,
    empty_cache,
    feed,
    inject,
    largest_error,
    session,
    step,
    uncached_logits,
)

MAIN = ("opt", "codegen", "gpt2", "llama", "mistral", "gpt_neox", "bloom")
OTHERS = [name for name in ARCHITECTURES if name not in (*MAIN, "bert", "lfm2", *RESCALING)]
QUICK = [
    *((name, "tracer", "eager", "f32", "mask") for name in MAIN),
    ("gpt2", "tracer", "sdpa", "f32", "mask+positions"),
    ("gpt_neox", "tracer", "eager", "f16", "mask+positions"),
    ("opt", "dynamo", "sdpa", "f32", "ids"),
    ("llama", "dynamo", "eager", "f16", "positions"),
    ("mistral", "dynamo", "operator", "f32", "mask"),
    *(
        (name, "tracer", "eager", "f32", "mask")
        for name in ("deepseek_v3", "falcon", "gpt_neo", "gpt_oss", "mpt")
    ),
]


def does_export(architecture, exporter, attention, dtype, inputs):
    if architecture == "bloom":
        return attention == "eager"
    # The tracer lets a float32 mask into sdpa, after which most models fail ONNX's type checks.
    if (exporter, attention, dtype) == ("tracer", "sdpa", "f16"):
        return False
    # Without a mask, transformers looks for packed sequences with an operator that the tracer lacks.
    return exporter == "dynamo" or (attention != "operator" and "mask" in inputs)


def matrix():
    inputs = ("ids", "mask", "positions", "mask+positions")
    cases = itertools.product(
        MAIN, ("tracer", "dynamo"), ("eager", "sdpa", "operator"), ("f32", "f16"), inputs
    )
    others = itertools.product(OTHERS, ("tracer", "dynamo"), ["eager"], ["f32"], ["mask"])
    # The tracer's export of Cohere does not run even without a cache.
    slow = [
        *filter(lambda case: does_export(*case), cases),
        *(c for c in others if c[:2] != ("cohere", "tracer")),
    ]
    return [*QUICK, *(pytest.param(*case, marks=pytest.mark.full) for case in slow if case not in QUICK)]


@pytest.mark.parametrize(("architecture", "exporter", "attention", "dtype", "inputs"), matrix())
def test_exports_match_their_uncached_graphs(architecture, exporter, attention, dtype, inputs):
    # dynamo's time goes with the layers, and what layers share is seen in the f32 twin of each f16 case.
    case = (architecture, exporter, attention, dtype, inputs)
    layers = 1 if (exporter, dtype) == ("dynamo", "f16") and case not in QUICK else LAYERS
    model = exported(*case) if layers == LAYERS else exported(*case, layers)
    cached = assert_cached_well(model, tolerance=1e-2 if dtype == "f16" else 1e-5)
    assert len(cached.graph.output) == 1 + 2 * layers
    element = onnx.TensorProto.FLOAT16 if dtype == "f16" else onnx.TensorProto.FLOAT
    heads = ARCHITECTURES[architecture].get("num_key_value_heads")
    assert all(found[0] == element and heads in (None, found[1]) for found in cache_types(cached))


@pytest.mark.parametrize(
    "attend",
    [
        styles.buffered_mask,
        styles.is_causal,
        styles.interleaved,
        styles.einsum,
        styles.queries_merged_with_heads,
        styles.mask_merged_with_heads,
        styles.sequence_first,
        styles.rotary_in_place,
        styles.relative_bias,
        styles.mask_written_in_place,
        styles.squeezed,
    ],
)
@pytest.mark.parametrize("exporter", ["tracer", pytest.param("dynamo", marks=pytest.mark.full)])
def test_handwritten_decoders(attend, exporter):
    assert_cached_well(handwritten(attend, exporter))


def test_the_oldest_opset():
    assert_cached_well(handwritten(styles.squeezed, opset=11))


def test_the_attention_operator_with_is_causal_and_grouped_heads():
    model = handwritten(styles.grouped, "dynamo", 23)
    assert any(a.name == "is_causal" and a.i for node in model.graph.node for a in node.attribute)
    assert cache_types(assert_cached_well(model)) == {(onnx.TensorProto.FLOAT, 2, 8)}


def test_torch_transformer_layers():
    assert_cached_well(handwritten(None, "dynamo"))


@pytest.mark.parametrize(
    "keep", [lambda x: x[:, [-1]], lambda x: x[:, -1], lambda x: x[:, -1:], lambda x: x[:, x.shape[1] - 1]]
)
@pytest.mark.parametrize("exporter", ["tracer", pytest.param("dynamo", marks=pytest.mark.full)])
def test_a_decoder_that_keeps_only_the_last_logits(keep, exporter):
    assert_cached_well(handwritten(exporter=exporter, keep=keep))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_cache_holds_what_transformers_holds(architecture):
    ids = np.array([[5, 6, 7], [8, 9, 10]])
    runner = session(inject(exported(architecture, "tracer", "sdpa", "f32", "mask+positions")))
    _, cache = step(runner, feed(runner, ids, np.ones_like(ids)), empty_cache(runner, 2))
    with torch.no_grad():
        layers = pretend_trained(architecture)(torch.from_numpy(ids), use_cache=True).past_key_values.layers
    for number, layer in enumerate(layers):
        np.testing.assert_allclose(cache[f"past_key_values.{number}.key"], layer.keys, atol=1e-4)
        np.testing.assert_allclose(cache[f"past_key_values.{number}.value"], layer.values, atol=1e-4)


@pytest.mark.parametrize("architecture", MAIN)
def test_a_left_padded_batch_and_one_more_token(architecture):
    model = exported(architecture, "tracer", "eager", "f32", "mask")
    ids, mask = np.array([[0, 0, 5, 11], [7, 8, 9, 12]]), np.array([[0, 0, 1, 1], [1, 1, 1, 1]])
    runner = session(inject(model))
    first, cache = step(runner, feed(runner, ids[:, :3], mask[:, :3]), empty_cache(runner, 2))
    second, _ = step(runner, feed(runner, ids, mask, start=3), cache)
    assert not np.isnan(first).any()
    np.testing.assert_allclose(second[:, 0], uncached_logits(session(model), ids, mask)[:, 3], atol=1e-4)


@pytest.mark.parametrize("architecture", ["mistral", "opt", "bloom"])
def test_a_long_cache_and_a_wide_batch(architecture):
    model = exported(architecture, "tracer", "eager", "f32", "mask")
    assert largest_error(model, inject(model), batch=7, steps=(150, 1, 130, 1)) < 1e-4


@pytest.mark.parametrize("case", [*QUICK[:12], ("gpt_neo", "tracer", "eager", "f32", "mask")], ids="-".join)
def test_a_token_writes_bytes_linear_in_the_context(case, tmp_path):
    cached = inject(exported(*case))
    short, middle, long = (bytes_written(cached, context, tmp_path) for context in (20, 60, 100))
    assert long - middle == middle - short > 0


@pytest.mark.parametrize("attend", [styles.buffered_mask, styles.is_causal, styles.mask_written_in_place])
def test_a_token_of_a_handwritten_decoder_writes_bytes_linear_in_the_context(attend, tmp_path):
    cached = inject(handwritten(attend, "tracer"))
    short, middle, long = (bytes_written(cached, context, tmp_path) for context in (4, 10, 16))
    assert long - middle == middle - short > 0
