"""A pretrained ResNet-18, in which each convolution that a ReLU follows becomes the plugin op `conv_relu`.

python examples/resnet/resnet.py
"""

import copy
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

import dlop

conv_relu = dlop.torch.register(dlop.library.compile(Path(__file__).parent.parent / "conv_relu")).conv_relu


class ConvRelu(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias
        self.stride, self.padding = conv.stride[0], conv.padding[0]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return conv_relu(x, self.weight, self.bias, stride=self.stride, padding=self.padding)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1, self.act1 = nn.BatchNorm2d(outputs), nn.ReLU()
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend(
                [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
            )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x))))) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """Its parameters are named as in timm's checkpoints."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1, self.act1 = nn.BatchNorm2d(64), nn.ReLU()
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.act1(self.bn1(self.conv1(x))), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pretrained() -> ResNet18:
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


def with_conv_relu(model: ResNet18) -> ResNet18:
    """A copy with every batch norm folded, and with `conv_relu` in the stem and first in each block."""
    model = copy.deepcopy(model)
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    for part in model, *blocks:
        part.conv1 = ConvRelu(fuse_conv_bn_eval(part.conv1, part.bn1))
        part.bn1 = part.act1 = nn.Identity()
    for block in blocks:
        block.conv2, block.bn2 = fuse_conv_bn_eval(block.conv2, block.bn2), nn.Identity()
        if block.downsample:
            block.downsample = fuse_conv_bn_eval(*block.downsample)
    return model


if __name__ == "__main__":
    original, images = pretrained(), torch.randn(2, 3, 224, 224)
    swapped = with_conv_relu(original)
    with torch.no_grad():
        for name, model in ("eager", swapped), ("compiled", torch.compile(swapped, fullgraph=True)):
            print(f"{name}: logits differ by at most {(model(images) - original(images)).abs().max():.1e}")
