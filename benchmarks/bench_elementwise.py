"""Elementwise ops from Python functions, beside torch.compile.

Name parts to run only those: relu3, gelu, bandwidth, first_call, passes, threads, gpu.
"""

import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
from harness import best_times, report

import dlop

SIZES = {"16": 16, "65,025": 65_025, "2^20": 2**20, "2^24": 2**24}


@dlop.elementwise
def relu3(x: float) -> float:
    if x < 0:
        return 0.0
    if x < 1:
        return x**3 / 3
    return x - 2 / 3


@dlop.elementwise
def gelu(x: float) -> float:
    return 0.5 * x * (1 + math.erf(x * math.sqrt(0.5)))


def torch_relu3(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x < 0, 0.0, torch.where(x < 1, x**3 / 3, x - 2 / 3))


def torch_gelu(x: torch.Tensor) -> torch.Tensor:
    return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))


# The peer's backwards are written by hand, so that each is one kernel with no autograd around it.
def torch_relu3_vjp(x: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    return torch.where(x < 0, 0.0, torch.where(x < 1, grad * x * x, grad))


def torch_gelu_vjp(x: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    cdf = 0.5 * (1 + torch.erf(x * math.sqrt(0.5)))
    return grad * (cdf + x * torch.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))


def compiled(function: Callable[..., torch.Tensor], *arguments: torch.Tensor) -> Callable[[], torch.Tensor]:
    """`function` compiled for these very shapes. It fails unless the CPU's kernel is vector code."""
    from torch._inductor.utils import run_and_get_code

    torch.compiler.reset()
    peer = torch.compile(function, dynamic=False, fullgraph=True)
    _, code = run_and_get_code(peer, *arguments)
    if not arguments[0].is_cuda and not re.search(r"at::vec::Vectorized<float>::loadu", "".join(code)):
        raise SystemExit(f"torch.compile made scalar code for {function.__name__}")
    return partial(peer, *arguments)


def against_compile(op, forward, vjp) -> None:
    for label, count in SIZES.items():
        x, grad = torch.randn(2, count)
        for direction, ours, theirs, arguments in (
            ("forward", op, forward, [x]),
            ("backward", op.vjp, vjp, [x, grad]),
        ):
            peer = compiled(theirs, *arguments)
            torch.testing.assert_close(ours(*arguments), peer())
            times = best_times(partial(ours, *arguments), peer, rounds=15)
            target = 0.1 if count == 16 else 0.5 if count == 2**24 and op is relu3 else 1
            report(f"{op.__name__} {direction}, {label}", times[0], "torch.compile", times[1], target)


def bandwidth() -> None:
    x, out = torch.randn(2**24), torch.zeros(2**24)
    ours, copy = best_times(lambda: relu3(x, out=out), lambda: out.copy_(x))
    report("relu3 into out=, 2^24", ours, "Tensor.copy_", copy, 1 / 0.85)


def time_first_call(side: str) -> None:
    x = torch.randn(65_025)
    start = time.perf_counter()
    (dlop.elementwise(relu3.__wrapped__) if side == "dlop" else torch.compile(torch_relu3))(x)
    print(time.perf_counter() - start)


def first_call() -> None:
    def seconds(side: str) -> float:
        with tempfile.TemporaryDirectory() as empty:
            caches = dict.fromkeys(["DLOP_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], empty)
            command = [sys.executable, __file__, "--first-call", side]
            return float(subprocess.check_output(command, env=os.environ | caches))

    report("relu3, first call with an empty cache", seconds("dlop"), "torch.compile", seconds("torch"), 0.15)


@dlop.elementwise
def relu3_and_slope(x: float) -> tuple[float, float]:
    return relu3(x), 0.0 if x < 0 else x * x if x < 1 else 1.0


@dlop.elementwise
def gelu_and_slope(x: float) -> tuple[float, float]:
    cdf = 0.5 * (1 + math.erf(x * math.sqrt(0.5)))
    return x * cdf, cdf + x * math.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


@dlop.elementwise
def multiply(a: float, b: float) -> float:
    return a * b


def passes() -> None:
    """The two-pass vjp stores each element's slope, the least that it can, and then reads it back.

    dlop recomputes instead, which keeps less memory. On an EPYC with AVX2 that took 0.74 to 0.96 of the time
    for relu3, and 1.12 to 1.29 for GELU, whose ratio falls on either side of 1 from run to run.
    """

    def one_pass(op, x, grad, y, grad_x) -> None:
        op(x, out=y)
        op.library[f"{op.__name__}_backward"](x, grad, out=grad_x)

    def two_passes(op, x, grad, y, grad_x, slope) -> None:
        op(x, out=(y, slope))
        multiply(slope, grad, out=grad_x)

    for op, storing in ((relu3, relu3_and_slope), (gelu, gelu_and_slope)):
        for label in ("65,025", "2^24"):
            x, grad, y, ours, theirs, slope = (torch.randn(SIZES[label]) for _ in range(6))
            times = best_times(
                partial(one_pass, op, x, grad, y, ours),
                partial(two_passes, storing, x, grad, y, theirs, slope),
            )
            torch.testing.assert_close(ours, theirs)
            report(f"{op.__name__} forward and one-pass vjp, {label}", times[0], "stored slopes", times[1])


def threads() -> None:
    """Where a second thread starts to pay. Below the threshold both sides use one."""

    def with_threads(count: int, op, x, out) -> float:
        dlop.set_num_threads(count)  # not timed, since the next call must bind again
        return best_times(partial(op, x, out=out), rounds=3, round_seconds=0.005)[0]

    for op in (relu3, gelu):
        for power in range(12, 19):
            x, out = torch.randn(2, 2**power)
            turns = [[with_threads(count, op, x, out) for count in (0, 1)] for _ in range(7)]
            many, one = map(min, zip(*turns, strict=True))
            report(f"{op.__name__}, 2^{power}, all threads", many, "one thread", one)
    dlop.set_num_threads(0)


def gpu() -> None:
    if not torch.cuda.is_available():
        print("no GPU: its rows are skipped")
        return

    def finished(work: Callable[[], object]) -> None:
        for _ in range(20):
            work()
        torch.cuda.synchronize()

    for dtype in (torch.float32, torch.bfloat16):
        x, out = torch.randn(2, 2**26, device="cuda", dtype=dtype)
        for op, theirs in ((relu3, torch_relu3), (gelu, torch_gelu)):
            torch.testing.assert_close(op(x), theirs(x.float()).to(dtype))
            sides = partial(op, x, out=out), partial(out.copy_, x), compiled(theirs, x)
            ours, copy, peer = (
                each / 20 for each in best_times(*(partial(finished, side) for side in sides))
            )
            report(f"GPU {op.__name__}, 2^26 {dtype}", ours, "Tensor.copy_", copy, 1 / 0.95)
            report(f"GPU {op.__name__}, 2^26 {dtype}", ours, "torch.compile", peer)


PARTS = {
    "relu3": partial(against_compile, relu3, torch_relu3, torch_relu3_vjp),
    "gelu": partial(against_compile, gelu, torch_gelu, torch_gelu_vjp),
    **{part.__name__: part for part in (bandwidth, first_call, passes, threads, gpu)},
}

if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1:2] == ["--first-call"]:
        time_first_call(sys.argv[2])
    else:
        for name in sys.argv[1:] or PARTS:
            PARTS[name]()
