"""examples/conv_relu against PyTorch's conv2d and relu, on each distinct layer of ResNet-18."""

from functools import partial

import torch
from harness import ROOT, best_times, report

import dlop

# Input channels, output channels, input size, kernel, stride.
LAYERS = [
    (3, 64, 224, 7, 2),
    (64, 64, 56, 3, 1),
    (64, 128, 56, 3, 2),
    (64, 128, 56, 1, 2),
    (128, 128, 28, 3, 1),
    (128, 256, 28, 3, 2),
    (128, 256, 28, 1, 2),
    (256, 256, 14, 3, 1),
    (256, 512, 14, 3, 2),
    (256, 512, 14, 1, 2),
    (512, 512, 7, 3, 1),
]


def conv2d_relu(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor, stride: int, padding: int
) -> torch.Tensor:
    return torch.nn.functional.conv2d(x, w, bias, stride, padding).relu_()


def main() -> None:
    conv_relu = dlop.library.compile(ROOT / "examples/conv_relu").conv_relu
    torch.manual_seed(0)
    for batch in (1, 16):
        for inputs, outputs, size, kernel, stride in LAYERS:
            x, w = torch.randn(batch, inputs, size, size), torch.randn(outputs, inputs, kernel, kernel)
            bias = torch.randn(outputs)
            sides = [
                partial(f, x, w, bias, stride=stride, padding=kernel // 2) for f in (conv_relu, conv2d_relu)
            ]
            torch.testing.assert_close(sides[0](), sides[1](), rtol=1e-4, atol=2e-3)
            ours, pytorch = best_times(*sides, rounds=15)
            work = f"conv_relu {batch}x{inputs}x{size}x{size} -> {outputs}, {kernel}x{kernel} / {stride}"
            report(work, ours, "PyTorch conv2d + relu_", pytorch, at_most=1)


if __name__ == "__main__":
    main()
