"""Judges a cached model by the uncached one, apart from dlop's own verification."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from dlop.onnx import KeyValueCacheInjector
from dlop.onnxruntime import register

# Prefill, single steps, and chunks on a cache that is not empty.
STEPS = (3, 1, 1, 4, 1, 2)


def session(model, optimize=True, plugins=()):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for plugin in plugins:
        register(plugin, options)
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def encoded(batch, length=9):
    """An encoder's output. Row n has n tokens of padding, as far as the length allows."""
    states = np.random.default_rng(length).standard_normal((batch, length, 32), "f")
    mask = np.arange(length) < np.maximum(length - np.arange(batch)[:, None], 1)
    return {"encoder_hidden_states": states, "encoder_attention_mask": mask.astype(np.int64)}


def feed(runner, ids, mask, start=0):
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    known = {"attention_mask": mask, "position_ids": positions[:, start:], **encoded(len(ids))}
    names = [each.name for each in runner.get_inputs() if not each.name.startswith("past")]
    return {name: known.get(name, ids[:, start:]) for name in names}


def empty_cache(runner, batch):
    dtypes = {"float": "float32"}
    return {
        each.name: np.zeros(
            (batch, each.shape[1], 0, each.shape[3]), dtypes.get(each.type[7:-1], each.type[7:-1])
        )
        for each in runner.get_inputs()
        if each.name.startswith("past")
    }


def step(runner, inputs, cache):
    outputs = dict(
        zip([each.name for each in runner.get_outputs()], runner.run(None, inputs | cache), strict=True)
    )
    presents = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
    return outputs["logits"], {name: new if new.size else cache[name] for name, new in presents.items()}


def uncached_logits(runner, ids, mask):
    """Row by row where it may be, since some exports with RotaryEmbedding run only on a batch of one."""
    parts = 1 if isinstance(runner.get_inputs()[0].shape[0], int) else len(ids)
    inputs = feed(runner, ids, mask)
    rows = [{name: np.split(array, parts)[part] for name, array in inputs.items()} for part in range(parts)]
    return np.concatenate([runner.run(["logits"], row)[0] for row in rows], dtype=np.float64)


def largest_error(original, cached, batch=3, steps=STEPS, optimize=True, plugins=()):
    """Relative to the largest logit. Row n has n tokens of left padding, if the model takes a mask."""
    plain, fast = session(original, optimize), session(cached, optimize, plugins)
    ids = np.random.default_rng(0).integers(3, 90, (batch, sum(steps)))
    mask = np.ones_like(ids)
    if "attention_mask" in [each.name for each in plain.get_inputs()]:
        mask = (np.arange(sum(steps)) >= np.arange(batch)[:, None] % steps[0]).astype(np.int64)
    cache, end, errors = empty_cache(fast, batch), 0, []
    for count in steps:
        start, end = end, end + count
        expected = uncached_logits(plain, ids[:, :end], mask[:, :end])
        logits, cache = step(fast, feed(fast, ids[:, :end], mask[:, :end], start), cache)
        assert all(tensor.shape[0] == batch for tensor in cache.values())
        assert all(tensor.shape[2] == end for name, tensor in cache.items() if "encoder" not in name)
        if expected.shape[:-1] == (batch, end):
            real = mask[:, start:end] == 1
            expected, logits = expected[:, start:][real], logits[real]
        assert logits.shape == expected.shape
        errors.append(np.abs(logits - expected).max() / np.abs(expected).max())
    return np.max(errors)


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def assert_well_formed(original, cached):
    onnx.checker.check_model(cached, full_check=True)
    read = {name for node in all_nodes(cached.graph) for name in node.input}
    read |= {output.name for output in cached.graph.output}
    assert [node.name for node in cached.graph.node if read.isdisjoint(node.output)] == []
    kept = {tensor.name: tensor for tensor in cached.graph.initializer}
    assert set(kept) <= read
    for tensor in original.graph.initializer:
        is_weight = tensor.data_type != onnx.TensorProto.INT64 and np.prod(tensor.dims) > 1
        if tensor.name in kept or is_weight:
            assert kept[tensor.name].SerializeToString() == tensor.SerializeToString()


def cache_types(cached):
    """The set of (element type, heads, head size) among the cache's inputs."""
    types = [each.type.tensor_type for each in cached.graph.input if each.name.startswith("past")]
    return {(t.elem_type, t.shape.dim[1].dim_value, t.shape.dim[3].dim_value) for t in types}


def inject(model):
    before = model.SerializeToString()
    cached = KeyValueCacheInjector().apply(model)
    assert model.SerializeToString() == before
    return cached


def assert_cached_well(model, tolerance=1e-5, optimize=True):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*the cached model fails")
        cached = inject(model)
    assert_well_formed(model, cached)
    assert largest_error(model, cached, optimize=optimize) <= tolerance
    assert largest_error(model, cached, batch=1, steps=(1, 1, 5), optimize=optimize) <= tolerance
    return cached


def profile(cached, folder, run):
    """What ONNX Runtime records of each node, while `run` uses a session."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    runner = onnxruntime.InferenceSession(cached.SerializeToString(), options, ["CPUExecutionProvider"])
    run(runner)
    return [event["args"] for event in json.loads(Path(runner.end_profiling()).read_text())]


def bytes_written(cached, context, folder, encoder_length=9):
    """The bytes that all nodes write for one token."""

    def one_token(runner):
        ids = np.ones((1, context), np.int64)
        cache = {
            name: np.zeros(
                (1, e.shape[1], encoder_length if "encoder" in name else context - 1, e.shape[3]), e.dtype
            )
            for name, e in empty_cache(runner, 1).items()
        }
        inputs, states = feed(runner, ids, ids, context - 1), encoded(1, encoder_length)
        step(runner, {name: states.get(name, array) for name, array in inputs.items()}, cache)

    return sum(int(node.get("output_size", 0)) for node in profile(cached, folder, one_token))
