import copy
import re
import warnings

import numpy as np
import onnx
import pytest
import torch
from kv_cache.exports import export
from kv_cache.graphs import renamed_input, with_plugin_ops, without_plugin_ops
from kv_cache.oracle import (
    assert_cached_well,
    bytes_written,
    cache_types,
    empty_cache,
    encoded,
    feed,
    inject,
    largest_error,
    profile,
    session,
    step,
)
from kv_cache.quantizers import quantized
from kv_cache.translators import DecoderLogits, exported_decoder, pretend_trained_translator

from dlop._cli import main
from dlop.onnx._kv_cache.rewriting.encoder import EncoderCache

T5 = ("t5", "tracer", "eager", True)
WHISPER = ("whisper", "tracer", "sdpa", True)
QUICK = [T5, WHISPER, ("bart", "tracer", "eager", True), ("whisper", "dynamo", "operator", False)]
SLOW = [
    ("t5", "dynamo", "eager", False),
    ("t5", "dynamo", "sdpa", True),
    ("umt5", "tracer", "eager", True),
    ("whisper", "dynamo", "eager", False),
    ("bart", "dynamo", "operator", True),
    ("marian", "dynamo", "sdpa", False),
    ("pegasus", "tracer", "sdpa", True),
]


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(c, marks=pytest.mark.full) for c in SLOW)], ids=str)
def test_decoders_match_their_uncached_graphs(case):
    with warnings.catch_warnings(action="error", category=UserWarning):
        cached = assert_cached_well(exported_decoder(*case))
    assert len(cached.graph.output) == 9
    assert cache_types(cached) == {(onnx.TensorProto.FLOAT, 4, 8)}


def test_the_names_and_their_order_are_optimums():
    graph = inject(exported_decoder(*T5)).graph
    parts = [
        f"{n}.{side}.{part}" for n in "01" for side in ("decoder", "encoder") for part in ("key", "value")
    ]
    assert [each.name for each in graph.input][4:] == [f"past_key_values.{part}" for part in parts]
    assert [each.name for each in graph.output] == ["logits", *(f"present.{part}" for part in parts)]


def test_relative_positions_past_the_last_bucket():
    model = exported_decoder(*T5)
    assert largest_error(model, inject(model), batch=2, steps=(15, 1, 1, 120, 1, 30, 1)) < 1e-4


@pytest.mark.parametrize("case", [T5, WHISPER], ids=str)
@pytest.mark.parametrize(("batch", "length"), [(1, 1), (3, 7), (5, 200)])
def test_logits_and_cache_are_those_of_transformers(case, batch, length):
    runner, model = session(inject(exported_decoder(*case))), pretend_trained_translator(case[0])
    ids = np.random.default_rng(0).integers(3, 90, (batch, 6))
    names = [each.name for each in runner.get_inputs()]
    states = {name: array for name, array in encoded(batch, length).items() if name in names}
    cache, logits = empty_cache(runner, batch), []
    for start, end in ((0, 2), (2, 3), (3, 6)):
        inputs = feed(runner, ids[:, :end], np.ones_like(ids[:, :end]), start) | states
        new, cache = step(runner, inputs, cache)
        logits.append(new)
    with torch.no_grad():
        tensors = {name: torch.from_numpy(array) for name, array in states.items()}
        expected = model.get_decoder()(torch.from_numpy(ids), **tensors, use_cache=True)
        np.testing.assert_allclose(np.hstack(logits), model.get_output_embeddings()(expected[0]), atol=2e-4)
    held = expected.past_key_values
    for side, layers in (("decoder", held.self_attention_cache), ("encoder", held.cross_attention_cache)):
        for number, layer in enumerate(layers.layers):
            np.testing.assert_allclose(cache[f"past_key_values.{number}.{side}.key"], layer.keys, atol=1e-4)
            np.testing.assert_allclose(
                cache[f"past_key_values.{number}.{side}.value"], layer.values, atol=1e-4
            )


def first_step(runner):
    ids = np.array([[5, 6, 7], [8, 9, 10]])
    _, cache = step(runner, feed(runner, ids[:, :2], np.ones_like(ids[:, :2])), empty_cache(runner, 2))
    return feed(runner, ids, np.ones_like(ids), 2), cache


@pytest.mark.parametrize("case", QUICK, ids=str)
def test_a_later_step_does_not_read_the_encoders_output(case):
    runner = session(inject(exported_decoder(*case)))
    inputs, cache = first_step(runner)
    spoiled = inputs | {"encoder_hidden_states": np.full_like(inputs["encoder_hidden_states"], np.nan)}
    np.testing.assert_array_equal(step(runner, spoiled, cache)[0], step(runner, inputs, cache)[0])
    assert not np.isnan(step(runner, spoiled, cache)[0]).any()


@pytest.mark.parametrize("scheme", [None, "QDQ", "dynamic"])
@pytest.mark.filterwarnings("ignore:.*quantises dynamically")
def test_the_encoders_output_is_projected_in_the_first_step_only(scheme, tmp_path):
    model = quantized(exported_decoder(*T5), scheme) if scheme else exported_decoder(*T5)
    cached = inject(model)

    def count(steps):
        def run(runner):
            inputs, cache = first_step(runner)
            for _ in range(steps):
                step(runner, inputs, cache)

        shapes = [node.get("output_type_shape", []) for node in profile(cached, tmp_path, run)]
        return sum([2, 9, 32] in output.values() for outputs in shapes for output in outputs)

    assert count(0) == count(3) >= 4


def test_a_later_step_copies_none_of_the_encoders_keys_and_values(tmp_path):
    cached = inject(exported_decoder("bart", "tracer", "eager", True))
    short, long = (bytes_written(cached, 10, tmp_path, length) for length in (100, 200))
    one_layers_keys_and_values = 2 * 100 * 32 * 4
    assert 0 < long - short < one_layers_keys_and_values


def test_a_token_writes_bytes_linear_in_the_context(tmp_path):
    cached = inject(exported_decoder(*T5))
    short, middle, long = (bytes_written(cached, context, tmp_path) for context in (20, 60, 100))
    assert long - middle == middle - short > 0


def test_an_empty_cache_on_either_side_computes_the_encoders_anew():
    runner = session(inject(exported_decoder(*T5)))
    inputs, cache = first_step(runner)
    empty = empty_cache(runner, 2)
    own = {name: empty[name] if "encoder" in name else array for name, array in cache.items()}
    np.testing.assert_allclose(step(runner, inputs, own)[0], step(runner, inputs, cache)[0], atol=1e-6)

    stale = {name: array + 1 if "encoder" in name else empty[name] for name, array in cache.items()}
    inputs["attention_mask"] = inputs["attention_mask"][:, :1]
    np.testing.assert_array_equal(step(runner, inputs, stale)[0], step(runner, inputs, empty)[0])


@pytest.mark.parametrize("scheme", ["QDQ", "QOperator"])
def test_static_quantization(scheme):
    cached = assert_cached_well(quantized(exported_decoder(*T5), scheme), optimize=False)
    assert cache_types(cached) == {(onnx.TensorProto.INT8, 4, 8)}


@pytest.mark.parametrize("suffixes", [["_proj/MatMul"], ["/LayerNormalization"]])
@pytest.mark.parametrize("declare", [False, True])
def test_plugin_ops(suffixes, declare):
    with pytest.warns(UserWarning, match="plugin ops"):
        cached = inject(with_plugin_ops(exported_decoder(*WHISPER), suffixes, declare))
    assert len(cached.graph.output) == 9
    assert largest_error(exported_decoder(*WHISPER), without_plugin_ops(cached)) < 1e-5


def verified(model, folder, capsys, **options):
    onnx.save(copy.deepcopy(model), folder / "model.onnx", **options)
    assert main(["kv-cache", str(folder / "model.onnx"), str(folder / "cached.onnx")]) == 0
    out = capsys.readouterr().out
    assert "Found 8 matches: the keys and values of 2 layers, and the encoder's in 2" in out
    assert float(re.search(r"Largest error[^:]*: (\S+),", out)[1]) < 1e-3
    return folder / "cached.onnx"


def test_the_command_with_external_weights(tmp_path, capsys):
    cached = verified(exported_decoder(*T5), tmp_path, capsys, save_as_external_data=True)
    assert largest_error(exported_decoder(*T5), cached) < 1e-5


def test_the_command_catches_a_wrong_encoder_cache(tmp_path, capsys, monkeypatch):
    attended = EncoderCache._attended

    def keys_for_values(self, layer, *rest):
        return attended(self, [cache._replace(past=layer[0].past) for cache in layer], *rest)

    monkeypatch.setattr(EncoderCache, "_attended", keys_for_values)
    onnx.save(exported_decoder(*WHISPER), tmp_path / "model.onnx")
    assert main(["kv-cache", str(tmp_path / "model.onnx"), str(tmp_path / "cached.onnx")]) == 1
    assert "the cached model differs from the original" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names",
    [
        ("tokens", "memory", "source_mask", "target_mask"),
        ("decoder_input_ids", "hidden", "attention_mask", "decoder_attention_mask"),
    ],
)
def test_other_names_in_another_order(names, tmp_path, capsys):
    model = exported_decoder(*T5)
    for value, name in reversed(list(zip(model.graph.input, names, strict=True))):
        model = renamed_input(model, value.name, name)
    model.graph.input.append(model.graph.input[0])
    del model.graph.input[0]
    shapes = {each.name: each.shape for each in session(verified(model, tmp_path, capsys)).get_inputs()}
    assert [shapes[name][1] for name in names] == ["sequence", "source", "source", "total_sequence_length"]


@pytest.mark.parametrize("length", [9, "sequence"])
def test_an_encoder_length_that_is_fixed_or_named_like_the_decoders(length):
    model = copy.deepcopy(exported_decoder(*T5))
    for value in model.graph.input[1:3]:
        setattr(value.type.tensor_type.shape.dim[1], "dim_value" if length == 9 else "dim_param", length)
    cached = inject(model)
    assert len(cached.graph.output) == 9
    assert largest_error(exported_decoder(*T5), cached) < 1e-5


class Whole(torch.nn.Module):
    """With the encoder in the same graph. Its embeddings stand in the place of its output."""

    def __init__(self, model, names):
        super().__init__()
        self.encoder, self.decoder = model.get_encoder(), DecoderLogits(model, names)

    def forward(self, inputs):
        ids, embeddings, mask, *rest = inputs
        return self.decoder(
            [ids, self.encoder(inputs_embeds=embeddings, attention_mask=mask)[0], mask, *rest]
        )


def test_an_encoder_in_the_same_graph_runs_once(tmp_path):
    names = [each.name for each in exported_decoder(*T5).graph.input]
    cached = assert_cached_well(export(Whole(pretend_trained_translator("t5"), names), names, "tracer"))
    short, middle, long = (bytes_written(cached, 10, tmp_path, length) for length in (20, 60, 100))
    assert long - middle == middle - short > 0
