"""Kernels as the tutorials teach them, built with the default flags, beside PyTorch's own."""

import runpy
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import ROOT, best_times, duration, report

import dlop

loops = dlop.library.compile(ROOT / "benchmarks/native/loops.cpp")
softmax = dlop.library.compile(ROOT / "examples/softmax")
rms_norm = dlop.library.compile(ROOT / "examples/rms_norm").rms_norm
standard = dlop.library.load(Path(dlop.__file__).parent / "lib/dlop/ops.so")
AdamW = runpy.run_path(str(ROOT / "examples/adamw/optimizer.py"))["AdamW"]


def compare(
    name: str, ours: Callable[[], torch.Tensor], peer: Callable[[], torch.Tensor], dtype: torch.dtype
) -> None:
    torch.testing.assert_close(ours().float(), peer().float(), rtol=0.02, atol=0.02)
    our_time, peer_time = best_times(ours, peer, rounds=15, round_seconds=0.01)
    report(f"{name}, {str(dtype).removeprefix('torch.')}", our_time, "PyTorch", peer_time, 1)


def stepper(make: Callable[..., torch.optim.Optimizer], start: torch.Tensor) -> Callable[[], torch.Tensor]:
    param = start.clone()
    param.grad = start.flip(0)
    optimizer = make([param], lr=1e-6)
    return lambda: optimizer.step() or param


def set_threads(count: int) -> None:
    torch.set_num_threads(count)
    dlop.set_num_threads(count)


for dtype in torch.float32, torch.bfloat16:
    random = partial(torch.randn, dtype=dtype)
    set_threads(1)
    x = random(2**20)
    compare(
        "AdamW on 2^20, one thread",
        stepper(AdamW, x),
        stepper(partial(torch.optim.AdamW, fused=True), x),
        dtype,
    )
    x = random(2**17)
    compare(
        "a sum of squares on 2^17, one thread", partial(loops.squares, x), partial(torch.dot, x, x), dtype
    )
    compare("exp on 2^17, one thread", partial(loops.exp, x), partial(torch.exp, x), dtype)

    set_threads(2)
    x = random(128, 768)
    compare("the standard gelu, 128x768", partial(standard.gelu, x), partial(F.gelu, x), dtype)
    for shape in (32, 128), (128, 768), (2048, 1024):
        x, row, size = random(shape), random(shape[1]), "x".join(map(str, shape))
        compare(
            f"rms_norm, {size}",
            partial(rms_norm, x, row),
            partial(F.rms_norm, x, row.shape, row, 1e-6),
            dtype,
        )
        compare(f"softmax, {size}", partial(softmax.softmax, x), partial(torch.softmax, x, -1), dtype)

with tempfile.TemporaryDirectory() as folder:
    source = Path(folder, "softmax.cpp")
    source.write_text((ROOT / "examples/softmax/softmax.cpp").read_text())
    start = time.perf_counter()
    dlop.library.compile(source)
    print(f"compiling examples/softmax: {duration(time.perf_counter() - start)}; target <= 3 s")
