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
PEER = "PyTorch conv2d + relu_"


def conv2d_relu(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor, stride: int, padding: int
) -> torch.Tensor:
    return torch.nn.functional.conv2d(x, w, bias, stride, padding).relu_()


def compare(conv_relu: dlop.library.Op, batch: int, dtype: torch.dtype, order: torch.memory_format) -> None:
    kind = f"{str(dtype).removeprefix('torch.')}{', channels last' * (order == torch.channels_last)}"
    has_targets = dtype == torch.float32 and order == torch.contiguous_format
    each_target, sum_target = (1 if batch == 1 else 1.05, 0.95) if has_targets else (None, None)
    totals = [0.0, 0.0]
    for inputs, outputs, size, kernel, stride in LAYERS:
        shapes = (batch, inputs, size, size), (outputs, inputs, kernel, kernel)
        x, w = (torch.randn(shape).to(dtype, memory_format=order) for shape in shapes)
        bias = torch.randn(outputs).to(dtype)
        ours, theirs = (
            partial(f, x, w, bias, stride=stride, padding=kernel // 2) for f in (conv_relu, conv2d_relu)
        )
        tolerance = 2e-3 if dtype == torch.float32 else 0.05
        torch.testing.assert_close(ours(), theirs(), rtol=tolerance, atol=tolerance)
        times = best_times(ours, theirs, rounds=20, round_seconds=0.005)
        totals = [total + time for total, time in zip(totals, times, strict=True)]
        work = f"{batch}x{inputs}x{size}x{size} -> {outputs}, {kernel}x{kernel} / {stride}, {kind}"
        report(work, times[0], PEER, times[1], each_target)
    report(f"all eleven at batch {batch}, {kind}", totals[0], PEER, totals[1], sum_target)


def main() -> None:
    conv_relu = dlop.library.compile(ROOT / "examples/conv_relu").conv_relu
    torch.manual_seed(0)
    for batch in (1, 16):
        compare(conv_relu, batch, torch.float32, torch.contiguous_format)
    compare(conv_relu, 16, torch.float32, torch.channels_last)
    compare(conv_relu, 16, torch.bfloat16, torch.contiguous_format)


if __name__ == "__main__":
    main()
