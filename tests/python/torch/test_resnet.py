import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/resnet/resnet.py"


@pytest.fixture(scope="module")
def models():
    example = SimpleNamespace(**runpy.run_path(EXAMPLE))
    original = example.pretrained()
    return original, example.with_conv_relu(original)


@pytest.mark.parametrize("backend", [None, pytest.param("inductor", marks=pytest.mark.full), "aot_eager"])
@torch.no_grad()
def test_logits_match(models, backend):
    original, model = models
    if backend is not None:
        model = torch.compile(model, backend=backend, fullgraph=True)
    images = torch.randn(2, 3, 224, 224)
    assert_close(model(images), original(images), atol=1e-4, rtol=1e-4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(images)
    names = [event.name for event in profile.events()]
    assert names.count("conv_relu::conv_relu") == 9
    assert "aten::batch_norm" not in names
