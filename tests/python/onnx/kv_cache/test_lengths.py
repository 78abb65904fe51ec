"""Models that change their ways at some length. A step is right or fails clearly, and is never wrong."""

import copy
import re
import warnings

import numpy as np
import onnx
import pytest
import torch
from kv_cache import handwritten as styles
from kv_cache.exports import SWITCH, exported, pretend_trained
from kv_cache.handwritten import handwritten, heads, later, merged
from kv_cache.oracle import empty_cache, feed, inject, largest_error, session, step, uncached_logits
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from dlop._cli import main
from dlop.onnx import UnsupportedModelError

LONGROPE = ("phi3/longrope", "dynamo", "eager", "f32", "mask+positions")
NTK = ("llama/ntk", "tracer", "eager", "f32", "mask+positions")
TOO_MANY = r"The KV cache cannot take this many tokens: at this length node .* Use fewer tokens"


def inject_rescaling(model):
    with pytest.warns(UserWarning, match="makes keys and values depend on the total length"):
        return inject(model)


def assert_right_until(model, cached, length, message):
    assert largest_error(model, cached, steps=(3, length - 6, 1, 1, 1)) < 1e-4
    for steps in ((length, 1), (3, length), (length + 1,), (2 * length,)):
        with pytest.raises(Fail, match=message):
            largest_error(model, cached, steps=steps)


@pytest.mark.parametrize(
    "case",
    [
        LONGROPE,
        NTK,
        ("llama/ntk", "tracer", "sdpa", "f32", "mask"),
        pytest.param(("phi3/longrope", "dynamo", "sdpa", "f32", "positions"), marks=pytest.mark.full),
        pytest.param(("phi3/longrope", "dynamo", "eager", "f32", "ids"), marks=pytest.mark.full),
    ],
    ids="-".join,
)
def test_rescaled_frequencies_are_right_up_to_the_switch_and_fail_past_it(case):
    model = exported(*case)
    assert_right_until(model, inject_rescaling(model), SWITCH, TOO_MANY)


def test_up_to_the_switch_the_logits_are_those_of_transformers():
    runner, reference = session(inject_rescaling(exported(*LONGROPE))), pretend_trained("phi3/longrope")
    ids, cache = np.random.default_rng(0).integers(3, 90, (1, SWITCH)), empty_cache(runner, 1)
    for end in range(1, SWITCH + 1):
        seen = ids[:, :end]
        logits, cache = step(runner, feed(runner, seen, np.ones_like(seen), end - 1), cache)
        with torch.no_grad():
            np.testing.assert_allclose(logits[0, -1], reference(torch.tensor(seen)).logits[0, -1], atol=1e-4)


@pytest.mark.parametrize("case", [LONGROPE, NTK], ids="-".join)
def test_a_cache_may_be_cut_back_lose_its_longest_row_and_be_joined(case):
    model = exported(*case)
    runner, ids = session(inject_rescaling(model)), np.random.default_rng(0).integers(3, 90, (3, SWITCH))
    mask = (np.arange(SWITCH) >= np.array([[0], [9], [4]])).astype(np.int64)
    pair, alone = (
        step(runner, feed(runner, ids[rows], mask[rows]), empty_cache(runner, len(rows)))[1]
        for rows in ([0, 1], [2])
    )
    cache = {name: np.concatenate([pair[name][1:], alone[name]])[:, :, :12] for name in pair}
    logits, _ = step(runner, feed(runner, ids[1:], mask[1:], 12), cache)
    np.testing.assert_allclose(logits, uncached_logits(session(model), ids[1:], mask[1:])[:, 12:], atol=1e-4)


def test_one_row_past_the_switch_fails_its_batch():
    runner, ids = session(inject_rescaling(exported(*LONGROPE))), np.full((2, SWITCH + 1), 5)
    mask = (np.arange(SWITCH + 1) >= np.array([[0], [9]])).astype(np.int64)
    with pytest.raises(Fail, match=TOO_MANY):
        step(runner, feed(runner, ids, mask), empty_cache(runner, 2))


def test_a_switch_at_4096():
    model = exported("phi3/128k", *LONGROPE[1:])
    runner = session(inject_rescaling(model))
    ids = np.random.default_rng(0).integers(3, 90, (1, 4097))
    mask, cache = np.ones_like(ids), empty_cache(runner, 1)
    for start, end in ((0, 4095), (4095, 4096)):
        logits, cache = step(runner, feed(runner, ids[:, :end], mask[:, :end], start), cache)
    expected = uncached_logits(session(model), ids[:, :4096], mask[:, :4096])
    np.testing.assert_allclose(logits[:, -1], expected[:, -1], atol=1e-4)
    with pytest.raises(Fail, match=TOO_MANY):
        step(runner, feed(runner, ids, mask, 4096), cache)


def test_padding_does_not_count_towards_the_switch_where_the_positions_skip_it():
    model = exported(*LONGROPE)
    runner = session(inject_rescaling(model))
    ids = np.random.default_rng(0).integers(3, 90, (1, SWITCH + 4))
    mask = (np.arange(SWITCH + 4) >= 3)[None].astype(np.int64)
    _, cache = step(runner, feed(runner, ids[:, :SWITCH], mask[:, :SWITCH]), empty_cache(runner, 1))
    logits, cache = step(runner, feed(runner, ids[:, :-1], mask[:, :-1], SWITCH), cache)
    expected = uncached_logits(session(model), ids[:, :-1], mask[:, :-1])
    np.testing.assert_allclose(logits, expected[:, SWITCH:], atol=1e-4)
    with pytest.raises(Fail, match=TOO_MANY):
        step(runner, feed(runner, ids, mask, SWITCH + 3), cache)


@pytest.mark.parametrize(("case", "count"), [(LONGROPE, SWITCH), (NTK, SWITCH)], ids=str)
def test_padding_at_the_end_does_not_count_towards_the_switch(case, count):
    model = exported(*case)
    runner = session(inject_rescaling(model))
    ids = np.random.default_rng(0).integers(3, 90, (1, SWITCH + 4))
    mask = (np.arange(SWITCH + 4) < count)[None].astype(np.int64)
    logits, _ = step(runner, feed(runner, ids, mask), empty_cache(runner, 1))
    np.testing.assert_allclose(logits, uncached_logits(session(model), ids, mask), atol=1e-4)


def test_positions_that_jump_over_the_switch():
    runner, ids = session(inject_rescaling(exported(*LONGROPE))), np.array([[5, 6, 7, 8]])
    _, cache = step(runner, feed(runner, ids[:, :3], np.ones((1, 3), np.int64)), empty_cache(runner, 1))
    inputs = feed(runner, ids, np.ones_like(ids), 3) | {"position_ids": np.array([[3 * SWITCH]])}
    with pytest.raises(Fail, match="needs position_ids that count the unmasked tokens from 0"):
        step(runner, inputs, cache)


def test_a_model_without_its_weights_is_guarded_too(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(copy.deepcopy(exported(*LONGROPE)), path, save_as_external_data=True, size_threshold=0)
    with pytest.warns(UserWarning, match="could not be validated|depend on the total length"):
        onnx.save(inject(onnx.load(path, load_external_data=False)), path)
    assert_right_until(exported(*LONGROPE), onnx.load(path), SWITCH, TOO_MANY)


@pytest.mark.parametrize("case", [LONGROPE, NTK], ids="-".join)
def test_the_command_warns_and_verifies_below_the_switch(case, tmp_path, capsys):
    onnx.save(exported(*case), tmp_path / "model.onnx")
    assert main(["kv-cache", str(tmp_path / "model.onnx"), str(tmp_path / "cached.onnx")]) == 0
    out, progress = capsys.readouterr()
    assert re.search(r"warning: node '.*' \(ReduceMax\) makes keys and values depend", progress)
    assert "Largest error" in out


def length(x):
    return torch.as_tensor(x.shape[1])


def index(x):
    return torch.arange(x.shape[1])


def biased(bias):
    def attend(q, k, v, layer):
        scores = heads(q) @ heads(k).transpose(2, 3) + bias(q)
        return merged(scores.masked_fill(distance(q) < 0, -1e9).softmax(-1) @ heads(v))

    return attend


def alibi_less_its_maximum(q, k, v, layer):
    scores = heads(q) @ heads(k).transpose(2, 3) + (index(q) - length(q)) * 0.3
    scores = scores.masked_fill(later(q), -1e9)
    return merged((scores - scores.amax(-1, keepdim=True)).softmax(-1) @ heads(v))


def long_decoder(attend=styles.is_causal, **parts):
    return handwritten(attend, context=64, **parts)


def distance(x):
    return index(x)[:, None] - index(x)


SWITCHING = {
    "a scale": {"mix": lambda x: x * torch.where(length(x) > SWITCH, 2.0, 1.0)},
    "a clamped logarithm": {"mix": lambda x: x * (length(x) / SWITCH).log().clamp(min=0).add(1)},
    "a quotient": {"mix": lambda x: x + length(x) // (SWITCH + 1)},
    "a count": {"mix": lambda x: x + (index(x) >= SWITCH).sum()},
    "the last position": {"mix": lambda x: x + (index(x)[-1] >= SWITCH)},
    "a table looked up by the length": {"mix": lambda x: x + (torch.arange(64) > SWITCH)[length(x)]},
    "interpolated positions": {
        "mix": lambda x: x + torch.minimum(index(x) * SWITCH / length(x), index(x).float())[:, None]
    },
    "a sum from the end": {
        "mix": lambda x: x + (index(x) >= SWITCH).float().flip(0).cumsum(0).flip(0)[:, None]
    },
    "alibi's slope": {"attend": biased(lambda q: -distance(q) * SWITCH / length(q).clamp(min=SWITCH))},
    "a window from the end": {"attend": biased(lambda q: (index(q) < length(q) - SWITCH) * -9.0)},
}


@pytest.mark.parametrize("kind", SWITCHING)
def test_other_ways_to_switch(kind):
    model = long_decoder(**SWITCHING[kind])
    assert_right_until(model, inject_rescaling(model), SWITCH, TOO_MANY)


@pytest.mark.parametrize(
    "excess",
    [
        lambda x: length(x) - torch.minimum(length(x), torch.tensor(100_000)),
        lambda x: torch.maximum(-length(x), torch.tensor(-100_000)) + length(x),
        lambda x: torch.div(2 * length(x) - 200_001, 2, rounding_mode="trunc") - length(x) + 100_000,
    ],
    ids=["minimum", "maximum", "truncation"],
)
def test_a_switch_at_100_000(excess):
    runner = session(
        inject_rescaling(handwritten(styles.is_causal, context=100_001, mix=lambda x: x + excess(x)))
    )

    def one_more(held):
        cache = {name: np.zeros((1, styles.HEADS, held, styles.SIZE), "f") for name in empty_cache(runner, 1)}
        return step(runner, {"input_ids": np.array([[5]])}, cache)[0]

    assert np.isfinite(one_more(99_999)).all()
    with pytest.raises(Fail, match=TOO_MANY):
        one_more(100_000)


def test_the_oldest_opset():
    model = long_decoder(biased(lambda q: 0), opset=11, **SWITCHING["a scale"])
    assert_right_until(model, inject_rescaling(model), SWITCH, TOO_MANY)


def test_a_context_that_is_cropped():
    model = long_decoder(mix=lambda x: x[:, -SWITCH:])
    with pytest.warns(
        UserWarning, match=rf"fails past {SWITCH} tokens, where node .* \(Slice\) begins to cut"
    ):
        cached = inject(model)
    runner, ids = session(cached), np.ones((1, SWITCH + 1), np.int64)
    assert largest_error(model, cached, steps=(SWITCH - 1, 1)) < 1e-4
    _, cache = step(runner, {"input_ids": ids[:, 1:]}, empty_cache(runner, 1))
    with pytest.raises(Fail, match=f"The KV cache holds at most {SWITCH} tokens"):
        step(runner, {"input_ids": ids[:, :1]}, cache)


def test_a_chunk_that_passes_the_end_of_a_table():
    """The table's one remaining row would be broadcast over both tokens."""
    table = torch.randn(SWITCH, styles.WIDTH, generator=torch.Generator().manual_seed(0))
    runner = session(inject(long_decoder(mix=lambda x: x + table[: x.shape[1]])))
    _, cache = step(runner, {"input_ids": np.ones((1, SWITCH - 1), np.int64)}, empty_cache(runner, 1))
    step(runner, {"input_ids": np.array([[5]])}, cache)
    with pytest.raises(Fail, match=f"The KV cache holds at most {SWITCH} tokens"):
        step(runner, {"input_ids": np.array([[5, 6]])}, cache)


def test_a_size_that_bends_only_at_the_end_of_its_table_needs_no_warning():
    table = torch.randn(SWITCH, styles.WIDTH, generator=torch.Generator().manual_seed(0))
    model = long_decoder(mix=lambda x: x + table[: torch.minimum(length(x), torch.tensor(SWITCH))])
    with warnings.catch_warnings(action="error"):
        runner = session(cached := inject(model))
    assert largest_error(model, cached, steps=(3, SWITCH - 4, 1)) < 1e-4
    _, cache = step(runner, {"input_ids": np.ones((1, SWITCH), np.int64)}, empty_cache(runner, 1))
    with pytest.raises(Fail, match=f"The KV cache holds at most {SWITCH} tokens"):
        step(runner, {"input_ids": np.array([[5]])}, cache)


def test_a_switch_just_before_the_end_of_a_table():
    table = torch.randn(SWITCH + 1, styles.WIDTH, generator=torch.Generator().manual_seed(0))
    model = long_decoder(mix=lambda x: x + table[: x.shape[1]] * (length(x) > SWITCH))
    cached = inject_rescaling(model)
    assert largest_error(model, cached, steps=(SWITCH - 1, 1)) < 1e-4
    with pytest.raises(Fail, match=TOO_MANY):
        largest_error(model, cached, steps=(SWITCH, 1))


def test_a_position_past_the_end_of_a_table():
    runner = session(inject(handwritten(styles.is_causal)))
    _, cache = step(runner, {"input_ids": np.ones((1, 16), np.int64)}, empty_cache(runner, 1))
    message = (
        "The KV cache is full: a position lies past the 16 rows of the table that node '/positions/Gather'"
    )
    with pytest.raises(InvalidArgument, match=message):
        step(runner, {"input_ids": np.array([[5]])}, cache)


def test_a_size_that_seems_fixed():
    model = long_decoder(mix=lambda x: x + torch.arange(length(x).clamp(min=SWITCH)).float().mean())
    with pytest.warns(UserWarning, match=r"\(Clip\) gives a size"):
        cached = inject(model)
    assert_right_until(model, cached, SWITCH, "gives a size by another rule")


@pytest.mark.parametrize(
    "parts",
    [
        {"attend": biased(lambda q: (index(q) - length(q)) * 0.3)},
        {"attend": biased(lambda q: index(q).flip(0) * -0.3)},
        {"attend": biased(lambda q: torch.linspace(-9, 0, 64)[-q.shape[1] :])},
        {"attend": biased(lambda q: ((index(q) + length(q))[:, None] - (index(q) + length(q))).abs() * -0.3)},
        {"attend": alibi_less_its_maximum},
        {"attend": biased(lambda q: ((index(q) - length(q)) * 0.3).masked_fill(later(q), -1e9))},
        {"mix": lambda x: x + (index(x)[-1] + 1 - length(x))},
        {"mix": lambda x: x * (length(x) > 0)},
    ],
    ids=[
        "alibi from the end",
        "flipped",
        "a table's end",
        "offsets that cancel",
        "less the maximum",
        "masked",
        "zero",
        "true",
    ],
)
def test_what_only_seems_to_depend_on_the_length(parts):
    model = long_decoder(**parts)
    with warnings.catch_warnings(action="error"):
        cached = inject(model)
    assert largest_error(model, cached, steps=(3, 1, 40, 1, 19)) < 1e-4


def test_the_last_few_logits_at_any_length():
    model = long_decoder(keep=lambda x: x[:, -SWITCH:])
    runner, ids = session(inject(model)), np.random.default_rng(0).integers(3, 90, (1, 41))
    _, cache = step(runner, {"input_ids": ids[:, :40]}, empty_cache(runner, 1))
    logits, _ = step(runner, {"input_ids": ids[:, 40:]}, cache)
    np.testing.assert_allclose(logits, uncached_logits(session(model), ids, ids)[:, -1:], atol=1e-4)


def capped_alibi(q, k, v, layer):
    scores = (heads(q) @ heads(k).transpose(2, 3) + (index(q) - length(q)) * 0.3).tanh()
    return merged(scores.masked_fill(later(q), -1e9).softmax(-1) @ heads(v))


@pytest.mark.parametrize(
    "parts",
    [
        {"mix": lambda x: x / x.shape[1]},
        {"mix": lambda x: x + (x.shape[1] - index(x))[:, None]},
        {"mix": lambda x: x * (1 + length(x) * 1e-6)},
        {"attend": biased(lambda q: -distance(q) / length(q))},
        {"attend": biased(lambda q: torch.linspace(-3, 0, 64).square()[-q.shape[1] :])},
        {"attend": capped_alibi},
    ],
    ids=["scale", "countdown", "slight", "alibi over the length", "an uneven table's end", "capped alibi"],
)
def test_a_token_that_always_depends_on_the_length_is_refused(parts):
    message = r"the model is not causal: node '/layers/layers.0/.* change when more tokens follow"
    with pytest.raises(UnsupportedModelError, match=message):
        inject(long_decoder(**parts))
