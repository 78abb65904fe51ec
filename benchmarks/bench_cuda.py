"""Ops on a GPU beside PyTorch's, called from Python. Both sides allocate their result."""

import os
import sys
from collections.abc import Callable
from functools import partial

import torch
from harness import ROOT, best_times, report

import dlop

if not torch.cuda.is_available():
    print("no GPU: nothing was measured")
    sys.exit(1 if os.environ.get("DLOP_REQUIRE_GPU") else 0)


def times(calls: int, *sides: Callable[[], object]) -> list[float]:
    """Seconds for a call, in a run of them that ends when the GPU has done them all."""

    def run(work: Callable[[], object]) -> None:
        for _ in range(calls):
            work()
        torch.cuda.synchronize()

    return [seconds / calls for seconds in best_times(*(partial(run, work) for work in sides))]


def linear_then_relu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(x, weight, bias).relu_()


print(torch.cuda.get_device_name())
torch.set_default_device("cuda")
square = dlop.library.compile(ROOT / "tests/plugins/kernels.cu").square
gemm_relu = dlop.library.compile(ROOT / "examples/gemm_relu").gemm_relu
dropout = dlop.library.compile(ROOT / "examples/dropout").dropout

one = torch.full((1,), 3.0)
noise = torch.randn(2**26)
layers = [
    (torch.randn(m, k).bfloat16(), (torch.randn(n, k) / k**0.5).bfloat16(), torch.randn(n).bfloat16())
    for m, n, k in [(64, 768, 768), (4096, 3072, 768), (8192, 8192, 8192)]
]
torch.set_default_device(None)  # a default device would slow each of PyTorch's calls

assert square(one).item() == 9
ours, peer = times(1000, partial(square, one), partial(torch.relu, one))
report("square, 1 element", ours, "torch.relu", peer, 1)

for x, weight, bias in layers:
    sides = {
        "dlop": partial(gemm_relu, x, weight.T, bias),
        "linear + relu_": partial(linear_then_relu, x, weight, bias),
        "torch._addmm_activation": partial(torch._addmm_activation, bias, x, weight.T),
    }
    torch.testing.assert_close(sides["dlop"](), linear_then_relu(x, weight, bias), rtol=0.02, atol=0.05)
    seconds = dict(zip(sides, times(10 if len(x) > 4096 else 200, *sides.values()), strict=True))
    ours = seconds.pop("dlop")
    name = min(seconds, key=seconds.__getitem__)
    report(f"gemm_relu, bf16 {len(x)}x{len(weight)}x{x.shape[1]}", ours, name, seconds[name], 1)

for x in (noise, noise.bfloat16()):
    assert abs(dropout(x, p=0.3).count_nonzero().item() / x.numel() - 0.7) < 1e-3
    ours, peer = times(50, partial(dropout, x, p=0.3), partial(torch.nn.functional.dropout, x, 0.3))
    report(f"dropout, 2^26 {x.dtype}", ours, "PyTorch", peer, 1)
