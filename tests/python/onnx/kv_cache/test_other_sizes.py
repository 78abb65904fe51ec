"""Models whose rule for the length changes with the batch size, or with the encoder's length."""

import warnings

import numpy as np
import pytest
import torch
from kv_cache import handwritten as styles
from kv_cache.exports import export
from kv_cache.oracle import empty_cache, encoded, inject, session, step
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

TABLE = torch.randn(48, styles.WIDTH, generator=torch.Generator().manual_seed(0))


class Shifted(styles.Decoder):
    """Adds `shift(batch, source, target)`, of the three sizes, in each layer."""

    def __init__(self, shift):
        super().__init__(styles.is_causal, lambda x: x + shift(*self.sizes), context=64)

    def forward(self, inputs):
        ids, states = inputs
        self.sizes = [torch.as_tensor(size) for size in (ids.shape[0], states.shape[1], ids.shape[1])]
        return super().forward(inputs) + states.mean((1, 2), keepdim=True)


def shifted(shift):
    return export(Shifted(shift), ["input_ids", "encoder_hidden_states"], "tracer")


def assert_right(model, runner, batch, source, ends=(3, 4, 9)):
    ids, plain = np.random.default_rng(0).integers(3, 90, (batch, ends[-1])), session(model)
    states = {"encoder_hidden_states": encoded(batch, source)["encoder_hidden_states"]}
    cache = empty_cache(runner, batch)
    for start, end in zip((0, *ends), ends, strict=False):
        logits, cache = step(runner, {"input_ids": ids[:, start:end]} | states, cache)
        (expected,) = plain.run(None, {"input_ids": ids[:, :end]} | states)
        np.testing.assert_allclose(logits, expected[:, start:], atol=1e-4)


SWITCHES = {
    "a factor": lambda size, target: (size > 30).float() * target * 0.1,
    "a clamped factor": lambda size, target: (size - 30).clamp(min=0) * target * 0.1,
    "a truncated factor": lambda size, target: (size * 0.03).long() * target * 0.1,
    "a choice": lambda size, target: torch.where(size > 30, target, 0) * 0.1,
    "a pick": lambda size, target: torch.stack([target * 0, target])[(size > 30).long()] * 0.1,
    "a comparison": lambda size, target: size > target + 30,
    "a count": lambda size, target: (torch.arange(size) > 30).sum() * target * 0.1,
    "a count of ones": lambda size, target: torch.ones(size)[30:].sum() * target * 0.1,
    "indices": lambda size, target: (torch.arange(size) > target + 30).sum(),
    "slopes that cancel": lambda size, target: ((size * target - 2 * target) > 100).float(),
}


@pytest.mark.parametrize("of_batch", [False, True], ids=["source", "batch"])
@pytest.mark.parametrize("kind", SWITCHES)
def test_a_switch_that_only_a_large_size_reaches(kind, of_batch):
    model = shifted(lambda batch, source, target: SWITCHES[kind](batch if of_batch else source, target))
    with pytest.warns(UserWarning, match="depend on the total length"):
        runner = session(inject(model))
    assert_right(model, runner, 3, 9)
    with pytest.raises(Fail, match="The KV cache cannot take this many tokens"):
        assert_right(model, runner, *((35, 9) if of_batch else (3, 35)))


@pytest.mark.parametrize(
    "shift",
    [
        lambda batch, source, target: TABLE[torch.arange(target) + source],
        lambda batch, source, target: TABLE[torch.arange(source, source + target)],
        lambda batch, source, target: TABLE[source : source + target],
    ],
    ids=["added", "range", "slice"],
)
def test_positions_that_follow_the_source(shift):
    model = shifted(shift)
    with warnings.catch_warnings(action="error"):
        runner = session(inject(model))
    assert_right(model, runner, 3, 2, ends=(3, 4, 46))
    assert_right(model, runner, 1, 35, ends=(3, 4, 13))
    with pytest.raises(Exception, match="The KV cache is full"):
        assert_right(model, runner, 1, 35, ends=(12, 14))
