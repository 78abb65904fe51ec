"""The cache keeps no positions. Whatever `position_ids` a step is given, it is right or fails clearly."""

import numpy as np
import pytest
import torch
from kv_cache.exports import export, exported
from kv_cache.handwritten import Decoder, heads, later, merged
from kv_cache.oracle import empty_cache, inject, largest_error, session, step
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

UNCOUNTED = "The KV cache needs position_ids that count the unmasked tokens from 0, with 0 for padding"
JUMPS = {
    "ahead": [0, 1, 2, 9, 10],
    "back": [0, 1, 2, 1, 2],
    "to a new text": [0, 1, 2, 0, 1],
    "inside the prompt": [0, 1, 0, 3, 4],
    "from an offset": [7, 8, 9, 3, 4],
}


def assert_right_with(positions, model, cached, mask=None, tolerance=1e-4):
    """For a prompt of three tokens, and then single ones."""
    inputs = {"input_ids": np.arange(5, 10)[None], "position_ids": np.array([positions])}
    masks = {} if mask is None else {"attention_mask": np.array([mask])}
    expected, runner = session(model).run(None, inputs | masks)[0], session(cached)
    cache = empty_cache(runner, 1)
    for start, end in ((0, 3), (3, 4), (4, 5)):
        feeds = {name: each[:, start:end] for name, each in inputs.items()}
        logits, cache = step(runner, feeds | {name: each[:, :end] for name, each in masks.items()}, cache)
        np.testing.assert_allclose(logits[:, -1], expected[:, end - 1], atol=tolerance)


class ByPosition(Decoder):
    def __init__(self, change):
        def attend(q, k, v, layer):
            scores = change(heads(q) @ heads(k).transpose(2, 3), self.given[:, None, None])
            return merged(scores.masked_fill(later(q), -1e9).softmax(-1) @ heads(v))

        super().__init__(attend)

    def forward(self, inputs):
        self.given = inputs[1]
        return super().forward(inputs)


READERS = {
    "a window": lambda scores, p: scores.masked_fill(p.transpose(2, 3) - p > 2, -1e9),
    "a bias by distance": lambda scores, p: scores - (p.transpose(2, 3) - p).abs(),
    "a bias on the keys": lambda scores, p: scores + p,
    "the first position": lambda scores, p: scores * (1 + p[..., :1]),
    "a running sum": lambda scores, p: scores * torch.cos(p.cumsum(-1).transpose(2, 3).float()),
}


@pytest.mark.parametrize("kind", [*READERS, "packed texts"])
def test_a_model_that_reads_the_positions_of_cached_tokens(kind):
    """Given no mask, transformers starts a new text wherever the positions do not go on."""
    if kind in READERS:
        model, tolerance = export(ByPosition(READERS[kind]), ["input_ids", "position_ids"], "tracer"), 1e-4
    else:
        model, tolerance = exported("llama", "dynamo", "eager", "f16", "positions"), 0.03
    cached = inject(model)
    assert largest_error(model, cached) < tolerance
    for positions in JUMPS.values():
        with pytest.raises(Fail, match=UNCOUNTED):
            assert_right_with(positions, model, cached, tolerance=tolerance)


@pytest.mark.parametrize(
    "case",
    [
        ("gpt2", "tracer", "sdpa"),
        ("llama", "tracer", "sdpa"),
        ("xglm", "tracer", "eager"),
        ("llama/ntk", "tracer", "eager"),
    ],
    ids="-".join,
)
@pytest.mark.filterwarnings("ignore:.*depend on the total length")
def test_a_usual_model_takes_any_positions(case):
    model = exported(*case, "f32", "mask+positions")
    cached = inject(model)
    for positions in JUMPS.values():
        assert_right_with(positions, model, cached, [1] * 5)
    assert_right_with([1, 1, 0, 1, 2], model, cached, [0, 0, 1, 1, 1])
