"""Padding may see later tokens, and have any position, only while no real token sees it."""

import numpy as np
import pytest
import torch
from kv_cache.exports import export
from kv_cache.handwritten import Decoder, heads, later, merged
from kv_cache.oracle import empty_cache, inject, session, step
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

UNPADDED = np.ones((2, 12), np.int64)
PADDED = np.array([[0, 0, 0, *[1] * 9], [1, 1, 1, 1, 0, 0, *[1] * 6]])


class Padded(Decoder):
    """`score` takes the scores, the later keys, and the keys' padding and positions."""

    def __init__(self, score):
        def attend(q, k, v, layer):
            scores = score(heads(q) @ heads(k).transpose(2, 3), later(q), self.padding, self.given)
            return merged(scores.softmax(-1) @ heads(v))

        super().__init__(attend)

    def forward(self, inputs):
        self.padding, self.given = inputs[1][:, None, None] == 0, inputs[2][:, None, None]
        return super().forward(inputs) + 0 * inputs[2][..., None]


def comparison(score):
    model = export(Padded(score), ["input_ids", "attention_mask", "position_ids"], "tracer")
    plain, cached = session(model), session(inject(model))

    def assert_right(mask, filler=0, offset=0):
        ids = np.random.default_rng(0).integers(3, 90, mask.shape)
        positions = np.where(mask, mask.cumsum(1) - 1 + offset, filler)
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        expected, cache = plain.run(None, inputs)[0], empty_cache(cached, len(mask))
        for start, end in ((0, 2), (2, 7), (7, 8), (8, 12)):
            feeds = {name: each[:, start:end] for name, each in inputs.items()}
            logits, cache = step(cached, feeds | {"attention_mask": mask[:, :end]}, cache)
            real = mask[:, start:end] == 1
            np.testing.assert_allclose(logits[real], expected[:, start:end][real], atol=1e-4)

    return assert_right


def of_queries(x):
    return x.transpose(2, 3)


def keys(scores):
    return torch.arange(scores.shape[3])


SHOWING = {
    "only its queries are masked": lambda s, ahead, pad, p: s.masked_fill(ahead | of_queries(pad), -1e9),
    "all see the first token": lambda s, ahead, pad, p: s.masked_fill(
        ((ahead | pad) & (keys(s) > 0)) | of_queries(pad), -1e9
    ),
    "a late bias cancels its mask": lambda s, ahead, pad, p: (
        s + (ahead | pad) * -1e4 + ((keys(s)[:, None] == 10) & (keys(s) == 1)) * 1e4
    ),
}


@pytest.mark.parametrize("kind", SHOWING)
def test_padding_that_is_seen_and_sees_ahead(kind):
    assert_right = comparison(SHOWING[kind])
    assert_right(UNPADDED)
    with pytest.raises(Fail, match=r"for which node .* lets tokens see (padding|later ones)"):
        assert_right(PADDED)


def test_padding_that_is_seen_and_keeps_to_the_order():
    comparison(lambda s, ahead, pad, p: (s - pad * 2.0).masked_fill(ahead, -1e9))(PADDED)


READERS = {
    "a window": lambda s, ahead, pad, p: s.masked_fill(ahead | pad | (of_queries(p) - p > 3), -1e9),
    "a bias in a shallow mask": lambda s, ahead, pad, p: (
        s + ((p - of_queries(p)) * 0.3 - (ahead | pad) * 1e4)
    ),
    "an order by position": lambda s, ahead, pad, p: s.masked_fill((p > of_queries(p)) | pad, -1e9),
}


@pytest.mark.parametrize("kind", READERS)
def test_hidden_padding_may_have_any_position(kind):
    assert_right = comparison(READERS[kind])
    for filler in (0, 1, -1):
        assert_right(PADDED, filler)
    with pytest.raises(Fail, match="needs position_ids that count the unmasked tokens from 0, because"):
        assert_right(PADDED, offset=2)


PADDING_READERS = {
    "the first position": lambda s, ahead, pad, p: (s * (1 + p[..., :1])).masked_fill(ahead | pad, -1e9),
    "padding that is seen": lambda s, ahead, pad, p: (s + p - pad * 2.0).masked_fill(ahead, -torch.inf),
}


@pytest.mark.parametrize("kind", PADDING_READERS)
def test_padding_whose_position_reaches_real_tokens(kind):
    assert_right = comparison(PADDING_READERS[kind])
    assert_right(PADDED)
    with pytest.raises(Fail, match="from 0, with 0 for padding"):
        assert_right(PADDED, filler=1)
