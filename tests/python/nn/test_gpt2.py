import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

EXAMPLE = SimpleNamespace(**runpy.run_path(Path(__file__).resolve().parents[3] / "examples/gpt2/gpt2.py"))


@pytest.mark.parametrize("steps", [3, pytest.param(20, marks=pytest.mark.full)])
def test_distilgpt2_keeps_its_logits_and_its_loss_curve(steps):
    original, ids = EXAMPLE.pretrained()
    fused = EXAMPLE.FusedGPT2(original)
    with torch.no_grad():
        assert_close(fused(ids), original(ids).logits, atol=1e-3, rtol=1e-5)
    expected, losses = (EXAMPLE.fine_tune(model, ids, steps) for model in (original, fused))
    assert expected[-1] < 0.95 * expected[0]
    assert losses == pytest.approx(expected, rel=1e-3, abs=1e-4)
