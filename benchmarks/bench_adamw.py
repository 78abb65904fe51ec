"""A whole `step()` of examples/adamw against that of PyTorch's fused AdamW."""

import runpy

import torch
from harness import ROOT, best_times, report

AdamW = runpy.run_path(str(ROOT / "examples/adamw/optimizer.py"))["AdamW"]

SMALL = [(32, 32), (32,), (64, 16), (64,), (8, 8, 3, 3)] * 60
BLOCK = [(768,)] * 6 + [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768)]
DISTILGPT2 = [(50257, 768), (1024, 768), *BLOCK * 6, (768,), (768,)]


def parameters(shapes: list[tuple[int, ...]], dtype: torch.dtype) -> list[torch.Tensor]:
    torch.manual_seed(0)
    params = [torch.rand(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.rand_like(param)
    return params


def compare(name: str, shapes: list[tuple[int, ...]], dtype: torch.dtype) -> None:
    params = parameters(shapes, dtype), parameters(shapes, dtype)
    ours, theirs = AdamW(params[0]), torch.optim.AdamW(params[1], fused=True)
    ours.step()
    theirs.step()
    torch.testing.assert_close(*params, rtol=torch.finfo(dtype).eps * 4, atol=1e-5)
    our_time, peer_time = best_times(ours.step, theirs.step)
    work = f"{name}, {str(dtype).removeprefix('torch.')}"
    report(work, our_time, "AdamW(fused=True)", peer_time, 1)


# PyTorch keeps the moments of a bf16 parameter in bf16, so there it moves 14 bytes for our 22.
for dtype in torch.float32, torch.bfloat16:
    compare("300 small tensors", SMALL, dtype)
    compare("distilgpt2's 76 tensors", DISTILGPT2, dtype)
