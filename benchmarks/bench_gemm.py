"""examples/gemm_relu against oneDNN called directly, and against PyTorch's linear and relu."""

import ctypes
import subprocess
from functools import partial

import torch
from harness import ROOT, best_times, report

import dlop

SHAPES = [(1, 768, 768), (64, 768, 768), (512, 3072, 768), (1024, 1024, 1024)]
DECODING = [(m, n, k) for n, k in ((1536, 576), (4096, 4096)) for m in (1, 4, 8)]
RAGGED = [(3, 1001, 771), (197, 1001, 771), (1000, 10, 785)]
BUILD = ROOT / "build/dev"


def load_peer() -> ctypes.CDLL:
    subprocess.run(["ninja", "--quiet", "-C", BUILD, "onednn_gemm"], check=True)
    peer = ctypes.CDLL(str(BUILD / "benchmarks/onednn_gemm.so"))
    peer.make_gemm.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 4 + [ctypes.c_bool] * 2
    peer.make_gemm.restype = ctypes.c_void_p
    peer.run_gemm.argtypes = peer.free_gemm.argtypes = [ctypes.c_void_p]
    return peer


def linear_relu(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(a, b, bias).relu_()


def operands(
    m: int, n: int, k: int, dtype: torch.dtype
) -> tuple[torch.Tensor, dict[str, torch.Tensor], torch.Tensor]:
    """a, b in each layout, and the bias."""
    a, weight, bias = (torch.randn(shape).to(dtype) for shape in ((m, k), (n, k), (n,)))
    return a, {"b[K, N]": weight.T.contiguous(), "b = weight.T": weight.T}, bias


def against_onednn(gemm_relu: dlop.library.Op, peer: ctypes.CDLL, m: int, n: int, k: int) -> None:
    a, layouts, bias = operands(m, n, k, torch.float32)
    y = torch.empty(m, n)
    for layout, b in layouts.items():
        pointers = [tensor.data_ptr() for tensor in (a, b, bias, y)]
        plain, packed = (peer.make_gemm(m, n, k, *pointers, b.stride(0) == 1, p) for p in (False, True))
        sides = [
            *(partial(gemm_relu, a, each, bias, out=y) for each in (b, dlop.Constant(b))),
            *(partial(peer.run_gemm, g) for g in (plain, packed)),
        ]
        for side in sides:
            y.zero_()
            side()
            torch.testing.assert_close(y, linear_relu(a, b.T, bias), rtol=1e-4, atol=1e-3)
        ours, constant, direct, prepacked = best_times(*sides, rounds=30, round_seconds=0.005)
        work = f"gemm_relu f32 {m}x{n}x{k}, {layout}"
        report(work, ours, "oneDNN, direct", direct, at_most=1 / 0.98)
        report(f"{work}, Constant", constant, "oneDNN, b packed beforehand", prepacked)
        peer.free_gemm(plain)
        peer.free_gemm(packed)


def against_pytorch(gemm_relu: dlop.library.Op, dtype: torch.dtype, m: int, n: int, k: int) -> None:
    a, layouts, bias = operands(m, n, k, dtype)
    for layout, b in layouts.items():
        sides = [partial(gemm_relu, a, b, bias), partial(linear_relu, a, b.T, bias)]
        tolerance = 1e-3 if dtype.itemsize > 2 else 0.05
        torch.testing.assert_close(sides[0](), sides[1](), rtol=tolerance, atol=tolerance)
        ours, pytorch = best_times(*sides, rounds=20, round_seconds=0.005)
        work = f"gemm_relu {str(dtype).removeprefix('torch.')} {m}x{n}x{k}, {layout}"
        report(work, ours, "PyTorch linear + relu_", pytorch, at_most=1)


def main() -> None:
    gemm_relu = dlop.library.compile(ROOT / "examples/gemm_relu").gemm_relu
    gemm_relu(torch.ones(1, 1), torch.ones(1, 1))  # loads the oneDNN that the peer shares
    peer = load_peer()
    torch.manual_seed(0)
    for shape in SHAPES:
        against_onednn(gemm_relu, peer, *shape)
    for dtype in (torch.float32, torch.bfloat16):
        for shape in SHAPES + DECODING + RAGGED:
            against_pytorch(gemm_relu, dtype, *shape)
    for dtype in (torch.float64, torch.float16):
        against_pytorch(gemm_relu, dtype, 256, 768, 768)


if __name__ == "__main__":
    main()
