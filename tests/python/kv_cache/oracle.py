"""Judges a cached model by the uncached one, apart from dlop's own verification."""

import json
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


def feed(runner, ids, mask, start=0):
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    known = {"attention_mask": mask, "position_ids": positions[:, start:]}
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
    return outputs["logits"], {name: outputs[name.replace("past_key_values", "present")] for name in cache}


def uncached_logits(runner, ids, mask):
    """Row by row where it may be, since some exports with RotaryEmbedding run only on a batch of one."""
    parts = 1 if isinstance(runner.get_inputs()[0].shape[0], int) else len(ids)
    rows = zip(np.split(ids, parts), np.split(mask, parts), strict=True)
    return np.concatenate([runner.run(["logits"], feed(runner, *row))[0] for row in rows], dtype=np.float64)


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
        assert all(tensor.shape[0] == batch and tensor.shape[2] == end for tensor in cache.values())
        if expected.shape[:-1] == (batch, end):
            real = mask[:, start:end] == 1
            expected, logits = expected[:, start:][real], logits[real]
        assert logits.shape == expected.shape
        errors.append(np.abs(logits - expected).max() / np.abs(expected).max())
    return np.max(errors)


def assert_well_formed(original, cached):
    onnx.checker.check_model(cached, full_check=True)
    read = {name for node in cached.graph.node for name in node.input}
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
    cached = inject(model)
    assert_well_formed(model, cached)
    assert largest_error(model, cached, optimize=optimize) <= tolerance
    assert largest_error(model, cached, batch=1, steps=(1, 1, 5), optimize=optimize) <= tolerance
    return cached


def bytes_written(cached, context, folder):
    """The bytes that all nodes write for one token."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    runner = onnxruntime.InferenceSession(cached.SerializeToString(), options, ["CPUExecutionProvider"])
    ids = np.ones((1, context), np.int64)
    cache = {
        name: np.zeros((1, empty.shape[1], context - 1, empty.shape[3]), empty.dtype)
        for name, empty in empty_cache(runner, 1).items()
    }
    step(runner, feed(runner, ids, ids, context - 1), cache)
    events = json.loads(Path(runner.end_profiling()).read_text())
    return sum(int(event["args"].get("output_size", 0)) for event in events)
