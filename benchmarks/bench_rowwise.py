"""Row functions, forward with backward, beside torch.compile and our hand-written norms."""

import os
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

caches = tempfile.TemporaryDirectory()
os.environ |= {
    "THP_MEM_ALLOC_ENABLE": "1",
    "DLOP_CACHE_DIR": caches.name,
    "TORCHINDUCTOR_CACHE_DIR": caches.name,
}

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from harness import ROOT, best_times, report  # noqa: E402

import dlop  # noqa: E402

Tensor = torch.Tensor
llm = runpy.run_path(str(ROOT / "examples/llm/llm.py"))
SHAPES = {(2048, 1024): 0.8, (32, 128): 0.3, (64, 50257): 0.8}


def rms_norm(x: Tensor, w: Tensor) -> Tensor:
    wide = x.float()
    return (wide / torch.sqrt((wide * wide).mean(-1, keepdim=True) + 1e-6) * w).to(x.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


# Each one's inputs: a row with `...`, a shared row, one with no gradient, or a label.
FORMULAS: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "rms_norm": ("rw", rms_norm),
    "layer_norm": ("rww", lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
    "softmax": ("r", lambda x: x.softmax(-1)),
    "rope": ("rcc", rope),
    "swiglu": ("rr", lambda gate, up: F.silu(gate) * up),
    "cross_entropy": ("rl", lambda z, label: F.cross_entropy(z, label, reduction="none")),
}

standard = dlop.library.load(Path(dlop.__file__).parent / "lib/dlop/ops.so")
BY_HAND: dict[str, Callable[..., Tensor]] = {
    "rms_norm": lambda x, w: standard.rms_norm(x, w, normalized_shape=w.shape, eps=1e-6),
    "layer_norm": lambda x, w, b: standard.layer_norm(x, w, b, normalized_shape=w.shape),
}


def inputs(kinds: str, shape: tuple[int, int], dtype: torch.dtype, device: str = "cpu") -> list[Tensor]:
    return [
        torch.randint(shape[1], shape[:1], device=device)
        if kind == "l"
        else torch.randn(
            shape if kind == "r" else shape[1:], dtype=dtype, device=device, requires_grad=kind != "c"
        )
        for kind in kinds
    ]


def step(function: Callable[..., Tensor], given: Sequence[Tensor]) -> Callable[[], tuple[Tensor, ...]]:
    tracked = [x for x in given if x.requires_grad]
    grad = torch.ones_like(function(*given)).normal_(
        generator=torch.Generator(given[0].device).manual_seed(0)
    )
    return lambda: torch.autograd.grad(function(*given), tracked, grad)


def first_call(function: Callable[..., Tensor], given: Sequence[Tensor]) -> float:
    start = time.perf_counter()
    step(function, given)()
    return time.perf_counter() - start


def compare(
    work: str,
    ours: Callable[..., Tensor],
    name: str,
    peer: Callable[..., Tensor],
    given: Sequence[Tensor],
    target: float,
) -> None:
    sides = step(ours, given), step(peer, given)
    torch.testing.assert_close(sides[0]()[0], sides[1]()[0], rtol=0.05, atol=0.05)
    our_time, peer_time = best_times(*sides, rounds=9, round_seconds=0.015)
    report(work, our_time, name, peer_time, target)


def on_the_cpu(name: str) -> None:
    kinds, formula = FORMULAS[name]
    torch.compiler.reset()
    compiled = torch.compile(formula, dynamic=False)
    given = inputs(kinds, (2048, 1024), torch.float32)
    report(
        f"{name}, first call", first_call(llm[name], given), "torch.compile", first_call(compiled, given), 0.2
    )
    for dtype in torch.float32, torch.bfloat16:
        for shape, target in SHAPES.items():
            work = f"{name}, {shape[0]}x{shape[1]}, {str(dtype).removeprefix('torch.')}"
            given = inputs(kinds, shape, dtype)
            compare(work, llm[name], "torch.compile", compiled, given, target)
            if name in BY_HAND:
                compare(work, llm[name], "written by hand", BY_HAND[name], given, 1.05)


def waited(work: Callable[[], object], device: str) -> None:
    for _ in range(20):
        work()
    if device == "cuda":
        torch.cuda.synchronize()


def beside_a_copy(name: str, shape: tuple[int, int], device: str) -> None:
    """The copy moves as many bytes as the forward must read and write."""
    kinds, formula = FORMULAS[name]
    for dtype in torch.float32, torch.bfloat16:
        given = [x.detach() for x in inputs(kinds, shape, dtype, device)]
        result = llm[name](*given)
        expected = formula(*(x.float() if x.is_floating_point() else x for x in given))
        torch.testing.assert_close(result.float(), expected, rtol=0.01, atol=1e-4)
        source = torch.empty(sum(x.nbytes for x in (*given, result)) // 2, dtype=torch.uint8, device=device)
        sides = partial(llm[name], *given), partial(torch.empty_like(source).copy_, source)
        ours, copy = best_times(*(partial(waited, side, device) for side in sides), rounds=5)
        work = f"{name} on {device.upper()}, {shape[0]}x{shape[1]}, {str(dtype).removeprefix('torch.')}"
        report(work, ours / 20, "a copy", copy / 20, 1 / 0.85 if device == "cuda" else None)


# The arguments are the names of ops; or `gpu`; or `copy`, which runs the GPU's rows on the CPU.
for each in sys.argv[1:] or FORMULAS:
    if each not in ("gpu", "copy"):
        on_the_cpu(each)
    elif each == "gpu" and not torch.cuda.is_available():
        print("GPU: not run, since PyTorch sees none")
    else:
        for op_name in FORMULAS:
            beside_a_copy(op_name, *(((32768, 4096), "cuda") if each == "gpu" else ((256, 4096), "cpu")))
