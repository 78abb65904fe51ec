"""Masks that hide later tokens only at first. A step is right or fails clearly."""

import numpy as np
import pytest
import torch
from kv_cache.exports import SWITCH, export, exported
from kv_cache.handwritten import Decoder, handwritten, heads, later, merged
from kv_cache.oracle import assert_cached_well, inject, largest_error, session
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from torch.nn import functional

from dlop.onnx import UnsupportedModelError

LEAKS = "The KV cache cannot take this input, for which node .* lets tokens see later ones"


def keys(x):
    return torch.arange(x.shape[1])


def queries(x):
    return keys(x)[:, None]


def table():
    hidden = torch.ones(64, 64, dtype=torch.bool).triu(1)
    hidden[5, SWITCH] = False
    return hidden


# Each first lets a token see a later one when there are more than SWITCH.
HIDDEN = {
    "late queries": lambda x: later(x) & (queries(x) < SWITCH - 1),
    "late keys": lambda x: later(x) & (keys(x) < SWITCH),
    "far keys": lambda x: later(x) & (keys(x) - queries(x) < SWITCH),
    "a band": lambda x: later(x).tril(SWITCH - 1),
    "a slanted edge": lambda x: keys(x) * (SWITCH - 1) > queries(x) * SWITCH,
    "one entry of a table": lambda x: table()[: x.shape[1], : x.shape[1]],
}
USES = {
    "filled": lambda scores, hidden: scores.masked_fill(hidden, -1e9).softmax(-1),
    "added": lambda scores, hidden: (scores + torch.where(hidden, -torch.inf, 0)).softmax(-1),
    "transposed": lambda scores, hidden: (
        scores.transpose(2, 3).masked_fill(hidden.t(), -1e9).softmax(2).transpose(2, 3)
    ),
}


def attention(weigh):
    return lambda q, k, v, layer: merged(weigh(heads(q) @ heads(k).transpose(2, 3), q) @ heads(v))


def assert_right_until_it_leaks(model):
    cached = inject(model)
    assert largest_error(model, cached, steps=(3, 1, SWITCH - 5, 1)) < 1e-4
    for steps in ((SWITCH, 1), (3, SWITCH), (SWITCH + 1,)):
        with pytest.raises(Fail, match=LEAKS):
            largest_error(model, cached, steps=steps)


@pytest.mark.parametrize(
    ("kind", "use"), [*((kind, "filled") for kind in HIDDEN), ("a band", "added"), ("far keys", "transposed")]
)
def test_a_mask_that_leaks_late(kind, use):
    attend = attention(lambda scores, q: USES[use](scores, HIDDEN[kind](q)))
    assert_right_until_it_leaks(handwritten(attend, context=64))


def test_the_mask_of_the_attention_operator():
    def attend(q, k, v, layer):
        seen = ~HIDDEN["far keys"](q)
        return merged(functional.scaled_dot_product_attention(heads(q), heads(k), heads(v), seen))

    assert_right_until_it_leaks(handwritten(attend, "dynamo", 23, context=64))


class ByPosition(Decoder):
    """Its padding has the position of the first real token, and so sees that one."""

    def __init__(self):
        super().__init__(attention(lambda scores, q: USES["filled"](scores, self.hidden)))

    def forward(self, inputs):
        _, mask, positions = inputs
        self.hidden = (positions[:, None, None] > positions[:, None, :, None]) | (mask[:, None, None] == 0)
        return super().forward(inputs)


def test_a_mask_that_compares_the_given_positions_lets_padding_see_ahead():
    model = export(ByPosition(), ["input_ids", "attention_mask", "position_ids"], "tracer")
    assert largest_error(model, inject(model)) < 1e-4


@pytest.mark.parametrize("architecture", ["gpt2", "bloom", "mistral", "gpt_neo", "mpt"])
def test_a_usual_mask_is_proved_and_so_costs_a_step_nothing(architecture):
    cached = inject(exported(architecture, "tracer", "eager", "f32", "mask"))
    assert [node.name for node in cached.graph.node if "cannot take this input" in node.name] == []


def test_two_masks_that_each_hide_a_part():
    def weigh(scores, q):
        return USES["filled"](scores.masked_fill(later(q).tril(2), -1e9), later(q).triu(3))

    with pytest.raises(UnsupportedModelError, match="no single mask hides all later tokens from node"):
        inject(handwritten(attention(weigh)))


def masked(scores, q):
    return scores.masked_fill(later(q), -1e9)


REVEALING = {
    "a key that all see": lambda s, q: torch.where(keys(q) == SWITCH, s, masked(s, q)).softmax(-1),
    "a filled score": lambda s, q: masked(s, q).masked_fill(keys(q) == SWITCH, 0).softmax(-1),
    "a factor of 0": lambda s, q: (masked(s, q) * (keys(q) != SWITCH)).softmax(-1),
    "a floor": lambda s, q: masked(s, q).maximum((keys(q) != SWITCH) * -1e9).softmax(-1),
    "an added weight": lambda s, q: masked(s, q).softmax(-1) + (keys(q) == SWITCH) * 0.1,
    "a filled weight": lambda s, q: masked(s, q).softmax(-1).masked_fill(keys(q) == SWITCH, 0.1),
}


@pytest.mark.parametrize("kind", REVEALING)
def test_a_node_that_undoes_the_mask_at_a_late_position(kind):
    with pytest.raises(UnsupportedModelError, match=r"node .* may bring back later tokens that a mask has"):
        inject(handwritten(attention(REVEALING[kind]), context=64))


@pytest.mark.parametrize("shift", [0.01, -0.01])
def test_weights_that_are_smoothed_over_all_tokens(shift):
    with pytest.raises(UnsupportedModelError, match=r"\(Add\) lets tokens see later ones"):
        inject(handwritten(attention(lambda s, q: masked(s, q).softmax(-1) + shift)))


KEEPING = {
    "a window": lambda s, q: masked(s, q).masked_fill(queries(q) - keys(q) > SWITCH, -1e9).softmax(-1),
    "a temperature": lambda s, q: (masked(s, q) * (1 + queries(q) * 0.01)).softmax(-1),
    "a decay": lambda s, q: masked(s, q).softmax(-1) * 0.9 ** keys(q),
    "a dropped weight": lambda s, q: masked(s, q).softmax(-1).masked_fill(keys(q) == SWITCH, 0),
    "a clipped softmax": lambda s, q: (masked(s, q).softmax(-1) * 1.03 - 0.03).clamp(0, 1),
    "no NaN": lambda s, q: masked(s, q).softmax(-1).nan_to_num(),
}


@pytest.mark.parametrize("kind", KEEPING)
def test_a_node_that_keeps_later_tokens_hidden(kind):
    model = handwritten(attention(KEEPING[kind]), context=64)
    assert largest_error(model, assert_cached_well(model), steps=(3, SWITCH, 1, 9)) < 1e-4


def weak(scores, q):
    return scores + later(q) * -1e4


def late_key(q):
    return (keys(q) == SWITCH) * 1e4


def late_query(q):
    return queries(q) == SWITCH - 1


def unmasked_if_blind(q):
    seen = ~later(q) & ~late_query(q)
    return seen | ~seen.any(-1, keepdim=True)


# With each, the token before SWITCH sees the next one, although the mask itself hides it.
CANCELLING = {
    "a bias after the mask": lambda s, q: weak(s, q) + late_key(q),
    "a bias before the mask": lambda s, q: weak(s + late_key(q), q),
    "a subtracted bias": lambda s, q: weak(s, q) - -late_key(q),
    "a bias on a filled score": lambda s, q: s.masked_fill(later(q), -1e4) + late_key(q),
    "a bias as large as a deep mask": lambda s, q: masked(s, q) + late_key(q) * 1e5,
    "two halves": lambda s, q: weak(s, q) + late_key(q) / 2 + late_key(q)[None] * 0.5,
    "a bias that lowers a row": lambda s, q: (s - late_query(q) * 1e4).masked_fill(later(q), -1e4),
    "a mask that lowers a row": lambda s, q: s + (later(q) | late_query(q)) * -1e4,
    "a second mask": lambda s, q: masked(s, q).masked_fill(late_query(q), -1e9),
    "a tiny factor": lambda s, q: weak(s, q) * torch.where(late_query(q), 1e-5, 1),
    "a row that is unmasked": lambda s, q: s.masked_fill(~unmasked_if_blind(q), -torch.inf),
}


def sees_ahead(model):
    ids, runner = np.random.default_rng(0).integers(3, 90, (3, SWITCH + 1)), session(model)
    short, long = (runner.run(None, {"input_ids": ids[:, :end]})[0] for end in (SWITCH, SWITCH + 1))
    return np.abs(long[:, :SWITCH] - short).max() > 1e-3


@pytest.mark.parametrize("kind", CANCELLING)
def test_what_cancels_a_mask_at_a_late_position(kind):
    model = handwritten(attention(lambda s, q: CANCELLING[kind](s, q).softmax(-1)), context=64)
    assert sees_ahead(model)
    cached = inject(model)
    assert largest_error(model, cached, steps=(3, 1, SWITCH - 6, 1)) < 1e-4
    for steps in ((SWITCH - 1, 1, 1), (3, SWITCH), (SWITCH + 1,)):
        with pytest.raises(Fail, match=LEAKS):
            largest_error(model, cached, steps=steps)


def test_a_bias_in_the_mask_of_the_attention_operator():
    def attend(q, k, v, layer):
        bias = (later(q) | late_query(q)) * -1e4
        return merged(functional.scaled_dot_product_attention(heads(q), heads(k), heads(v), bias))

    model = handwritten(attend, "dynamo", 23, context=64)
    assert sees_ahead(model)
    assert largest_error(model, inject(model), steps=(3, 1, SWITCH - 5)) < 1e-4
    with pytest.raises(Fail, match=LEAKS):
        largest_error(model, inject(model), steps=(3, SWITCH))


def test_a_bias_that_sinks_earlier_rows_as_the_text_grows():
    def weigh(scores, q):
        return (scores + (keys(q) - q.shape[1]) * 400.0).masked_fill(later(q), -1e4).softmax(-1)

    model = handwritten(attention(weigh), context=64)
    assert largest_error(model, inject(model)) < 1e-4
    with pytest.raises(Fail, match=LEAKS):
        largest_error(model, inject(model), steps=(1,) * 30)


def test_a_product_that_outweighs_its_mask():
    def attend(q, k, v, layer):
        q = q * (1 + late_query(q) * 1e5)
        return merged(weak(heads(q) @ heads(k).transpose(2, 3), q).softmax(-1) @ heads(v))

    model = handwritten(attend, context=64)
    assert sees_ahead(model)
    assert largest_error(model, inject(model)) < 1e-4
    with pytest.raises(Fail, match=r"the scores of node .* \(MatMul\) may outweigh their mask"):
        largest_error(model, inject(model), steps=(SWITCH - 1, 1, 1))


def test_a_mask_that_leaves_no_room_for_the_scores():
    with pytest.raises(UnsupportedModelError, match=r"mask before node .* lowers the scores .* too little"):
        inject(handwritten(attention(lambda s, q: (s + later(q) * -20.0).softmax(-1))))


def test_a_modest_bias_beside_a_finite_mask():
    model = handwritten(attention(lambda s, q: (weak(s, q) + keys(q) * 0.5).softmax(-1)), context=64)
    assert largest_error(model, assert_cached_well(model), steps=(3, SWITCH, 1, 30)) < 1e-4
