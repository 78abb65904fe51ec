"""ResNet-18 in channels-last, with `conv_relu` or with `dlop.nn.ReLU`, against the same of PyTorch's own."""

import copy
import runpy
from collections.abc import Callable
from functools import partial

import torch
from harness import ROOT, best_times, report
from torch import nn

import dlop

example = runpy.run_path(str(ROOT / "examples/resnet/resnet.py"))


def replaced(model: nn.Module, kind: type, make: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """A copy with `make(module)` in place of each module of this kind."""
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, kind):
                setattr(parent, name, make(child))
    return model


def from_torch_nn(layer: nn.Module) -> nn.Module:
    filters, channels, size, _ = layer.weight.shape
    conv = nn.Conv2d(channels, filters, size, layer.stride, layer.padding)
    conv.weight, conv.bias = layer.weight, layer.bias
    return nn.Sequential(conv, nn.ReLU(inplace=True))


def infer(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return model(images)


def train(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    model.zero_grad()
    logits = model(images)
    logits.square().mean().backward()
    return logits


def compare(name: str, ours: nn.Module, theirs: nn.Module, target: float | None) -> None:
    models = [model.to(memory_format=torch.channels_last) for model in (ours, theirs)]
    for work, batch in (infer, 1), (infer, 8), (train, 4):
        images = torch.randn(batch, 3, 224, 224).to(memory_format=torch.channels_last)
        sides = [partial(work, model, images) for model in models]
        torch.testing.assert_close(sides[0](), sides[1](), rtol=1e-3, atol=1e-3)
        our_time, peer_time = best_times(*sides, rounds=15)
        report(f"{name}, {work.__name__}, batch {batch}", our_time, "PyTorch", peer_time, target)


torch.manual_seed(0)
original = example["ResNet18"]().eval()
# Both sides have their batch norms folded.
folded = example["with_conv_relu"](original)
compare("conv_relu", folded, replaced(folded, example["ConvRelu"], from_torch_nn), 1)
compare("dlop.nn.ReLU", replaced(original, nn.ReLU, lambda _: dlop.nn.ReLU()), original, None)
